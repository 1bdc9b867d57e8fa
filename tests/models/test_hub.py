import copy
import json
import pickle
import shutil
import sys

import cloudpickle
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import concap_scale as cs
from concap_scale import submit
from concap_scale.cluster.slurm import SlurmOptions
from concap_scale.errors import ConcapWarning, InputError
from concap_scale.models import check_model, hub, open_encoder, open_model, padding_of
from tests.models.support import NO_DOUBTS, publish, save_image_classifier, save_text_classifier, sentences

pytestmark = NO_DOUBTS


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    return folder, *save_text_classifier(folder)


def test_a_text_classifier_with_its_tokenizer(text):
    (folder, module, tokenizer), texts = text, sentences(4)
    encoder = open_encoder(f"hf:{folder}")
    length = encoder.longest(texts)
    rows = encoder.encode_texts(texts, length)
    assert (encoder.takes, list(rows)) == ("text", ["input_ids", "attention_mask"])
    assert length == 2 + max(len(one.split()) for one in texts)
    model = open_model(f"hf:{folder}").for_rows(rows, None)
    info = check_model(model, rows)
    assert model.layer == "distilbert.embeddings.word_embeddings"
    assert info.class_names == ["bad", "fair", "good"]
    alone = [module(torch.tensor([tokenizer(one)["input_ids"]])).logits[0].tolist() for one in texts]
    np.testing.assert_allclose(info.probe_logits, alone, atol=1e-4)
    sent = pickle.loads(cloudpickle.dumps(model.recipe("cpu")))  # This is how it reaches a worker's process.
    np.testing.assert_allclose(sent(**{k: torch.tensor(v) for k, v in rows.items()}).logits, alone, atol=1e-4)
    with pytest.raises(InputError, match="'mask', which the model does not take"):
        model.for_rows({"input_ids": rows["input_ids"], "mask": rows["attention_mask"]}, None)
    with pytest.raises(InputError, match="padded"):
        assert open_model(module).for_rows(rows["input_ids"].astype(np.float32), None).layer == model.layer


def test_a_pair_of_sentences_is_one_sample(text):
    encoder, pairs = open_encoder(f"hf:{text[0]}"), [("a film", "very dull plot"), ("fine", "cast")]
    expected = text[2](*map(list, zip(*pairs, strict=True)), padding=True)["input_ids"]
    np.testing.assert_array_equal(encoder.encode_texts(pairs, encoder.longest(pairs))["input_ids"], expected)
    with pytest.warns(ConcapWarning, match="more than 6 tokens"):
        assert encoder.encode_texts(pairs, 6)["input_ids"].shape == (2, 6)


def test_long_texts_are_cut_with_one_doubt(text):
    encoder = open_encoder(f"hf:{text[0]}")
    assert encoder.longest(["a film", "very " * 40]) == 16
    assert encoder.encode_texts(["very " * 14], 16)["attention_mask"].all()
    with pytest.warns(ConcapWarning, match="more than 16 tokens") as seen:
        shapes = [encoder.encode_texts(["very " * 15], 16)["input_ids"].shape for _ in range(2)]
    assert len(seen) == 1 and shapes == [(1, 16)] * 2
    assert open_encoder(f"hf:{text[0]}", 9).longest(["a film"]) == 9
    with pytest.raises(InputError, match="takes 3 to 16 tokens"):
        open_encoder(f"hf:{text[0]}", 17)
    assert [padding_of(model) for model in (text[1], torch.nn.Linear(2, 2))] == [0, None]
    assert open_encoder("net.py:build") is open_encoder(text[1]) is None


def test_an_image_classifier_with_its_processor(tmp_path):
    module, processor = save_image_classifier(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    images = [Image.fromarray(pixels), Image.fromarray(pixels[:, :25, 0])]
    rows = open_encoder(f"hf:{tmp_path}").encode_images(images)
    model = open_model(f"hf:{tmp_path}", outputs=[11, 2]).for_rows(rows, "pixel_values")
    info = check_model(model, rows)
    expected = module(**processor([image.convert("RGB") for image in images], return_tensors="pt")).logits
    np.testing.assert_allclose(info.probe_logits, expected.detach()[:, [11, 2]], atol=1e-5)
    assert (model.layer, info.n_features, info.class_names[11]) == (None, 3 * 24 * 24, "kind 11")


def test_a_model_of_timm_names_the_missing_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    config = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {"input_size": [3, 224, 224]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for opener in (open_model, open_encoder):
        with pytest.raises(InputError, match=r"is a model of timm.*`pip install timm`"):
            opener(f"hf:{tmp_path}")


def test_timm_with_grey_images_other_weights_or_no_head(tmp_path):
    timm = pytest.importorskip("timm")
    config = {"input_size": (1, 24, 24), "mean": (0.4,), "std": (0.3,)}
    for seed, n_classes in enumerate([0, 3, 3]):
        torch.manual_seed(seed)
        module = timm.create_model("test_resnet", in_chans=1, num_classes=n_classes, pretrained_cfg_overlay=config)
        timm.models._hub.save_for_hf(module, tmp_path / str(seed), safe_serialization=True)
    with pytest.raises(InputError, match="a backbone with no head"):
        open_model(f"hf:{tmp_path / '0'}")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(module))(image.convert("L"))[None]
    np.testing.assert_array_equal(open_encoder(f"hf:{tmp_path / '1'}").encode_images([image])["pixel_values"], pixels)
    network = open_model(f"hf:{tmp_path / '1'}", tmp_path / "2/model.safetensors").build()
    np.testing.assert_allclose(network.forward(pixels.numpy())[0], module.eval()(pixels).detach(), atol=1e-6)


def test_weights_that_were_renamed_as_they_were_saved(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for seed, layers in enumerate([1, 2, 1]):
        torch.manual_seed(seed)
        config = transformers.ViTConfig(image_size=8, patch_size=4, **sizes | {"num_hidden_layers": layers})
        module = transformers.ViTForImageClassification(config).eval()
        module.save_pretrained(tmp_path / str(seed))
    pixels = torch.randn(2, 3, 8, 8)
    network = open_model(f"hf:{tmp_path / '0'}", tmp_path / "2/model.safetensors").build()
    np.testing.assert_allclose(network.forward(pixels.numpy())[0], module(pixels).logits.detach(), atol=1e-6)
    with pytest.raises(InputError, match="do not fit"):
        open_model(f"hf:{tmp_path / '0'}", tmp_path / "1/model.safetensors")


def edited(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return f"hf:{folder}"


def test_code_in_a_repository_is_never_run(text, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    for opener in (open_model, open_encoder):
        with pytest.raises(InputError, match="never run"):
            opener(edited(text[0], tmp_path, model_type="own", auto_map=classes))
        opener(edited(text[0], tmp_path, auto_map=classes))  # Transformers has a class of its own for this one.
    assert not (tmp_path / "ran").exists()


def test_models_that_are_not_trained_classifiers(text, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="DistilBertForMaskedLM, not an image or sequence classifier"):
        open_model(edited(text[0], tmp_path, architectures=["DistilBertForMaskedLM"]))
    with pytest.raises(InputError, match=r"no values .*layer\.1"):
        open_model(edited(text[0], tmp_path, n_layers=2))
    with pytest.raises(InputError, match=r"hold distilbert\.transformer\.layer\.0.*no place"):
        open_model(edited(text[0], tmp_path, n_layers=0))
    for task, way_on in (("regression", "threshold"), ("multi_label_classification", "--outputs")):
        with pytest.raises(InputError, match=f"{way_on}.*--accept not_single_label"):
            cs.capacity(edited(text[0], tmp_path, problem_type=task), sentences(8))
    assert cs.capacity(f"hf:{tmp_path}", sentences(8), outputs=[1], workers=1).outputs == (1,)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        open_encoder(f"hf:{tmp_path}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        open_model(f"hf:{text[0]}")


def test_an_adapter_is_never_ignored_where_peft_is_missing(text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"adapter.*pip install peft"):
        open_model(edited(text[0], tmp_path))


@pytest.mark.parametrize("base", ["a classifier", "beside it", "without a head"])
def test_an_adapter_gives_the_logits_of_peft(text, tmp_path, base):
    peft = pytest.importorskip("peft")
    folder, module, tokenizer = text
    if base == "without a head":
        body = copy.deepcopy(module.distilbert)
        body.config.num_labels = 2
        body.save_pretrained(folder := tmp_path / "body")
        tokenizer.save_pretrained(folder)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, target_modules=["v_lin"])
    tuned = peft.get_peft_model(type(module).from_pretrained(folder, num_labels=3), lora).eval()
    tuned.base_model.model.classifier.modules_to_save.default.bias.data += 1
    if base == "beside it":
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tuned.save_pretrained(tmp_path)
    rows = open_encoder(f"hf:{tmp_path}").encode_texts(sentences(4), 9)
    expected = tuned(**{key: torch.tensor(values) for key, values in rows.items()}).logits.detach()
    for given in (f"hf:{tmp_path}", tuned):
        np.testing.assert_allclose(
            check_model(open_model(given).for_rows(rows, None), rows).probe_logits, expected, atol=1e-4
        )
    with pytest.raises(InputError, match="'mask', which the model does not take"):
        open_model(tuned).for_rows(rows | {"mask": rows["attention_mask"]}, None)
    saved = peft.load_peft_weights(str(tmp_path))
    safetensors.torch.save_file(saved | {"base_model.model.stray.weight": torch.ones(2)}, tmp_path / "more")
    safetensors.torch.save_file({k: v for k, v in saved.items() if "lora_B" not in k}, tmp_path / "fewer")
    for name, message in [("more", "stray"), ("fewer", "no values .*lora_B")]:
        (tmp_path / name).replace(tmp_path / "adapter_model.safetensors")
        with pytest.raises(InputError, match=message):
            open_model(f"hf:{tmp_path}")


def test_a_submitted_run_keeps_its_revision_with_the_hub_switched_off(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(submit, "find_sbatch", str)
    monkeypatch.setattr(submit, "sbatch", lambda *_: ("1", None))
    monkeypatch.setattr("concap_scale.cluster.queued.ask_slurm", lambda *_: "")
    run, texts = tmp_path / "run", tmp_path / "texts.csv"
    texts.write_text("\n".join(["text", *sentences(12)]))
    options = {"model": "hf:lab/tiny", "data": texts, "workers": 1}
    queue = submit.Queue(SlurmOptions(), gpus=0)
    with pytest.raises(InputError, match="`hf download lab/tiny --revision main`"):
        submit.submit(run, queue, options)
    first = publish(tmp_path, 1)
    submit.submit(run, queue, options)
    second = publish(tmp_path, 2)
    submit.submit(run, queue, options)

    (first / "model.safetensors").rename(tmp_path / "kept")
    with pytest.raises(InputError, match=f"`hf download lab/tiny --revision {first.name}`"):
        cs.resume(run)
    shutil.copy(second / "model.safetensors", first)
    with pytest.raises(InputError, match=r"Changed: .*weights"):
        cs.resume(run)
    (tmp_path / "kept").replace(first / "model.safetensors")
    old, new = (cs.capacity(model, texts, workers=1).bits for model in (f"hf:{first}", "hf:lab/tiny"))
    assert cs.resume(run).bits == pytest.approx(old) != new


def test_an_adapter_is_pinned_with_its_base(tmp_path, monkeypatch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    first, folder = publish(tmp_path, 1), tmp_path / "adapter"
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, target_modules=["v_lin"])
    tuned = peft.get_peft_model(transformers.AutoModelForSequenceClassification.from_pretrained(first), lora)
    lora.base_model_name_or_path = "lab/tiny"
    tuned.save_pretrained(folder, save_embedding_layers=False)
    before, pinned = cs.capacity(f"hf:{folder}", sentences(8), workers=1).bits, hub.pin_revision(str(folder))
    assert pinned == f"hf:{folder}:base={first.name}"
    publish(tmp_path, 2)
    monkeypatch.setattr(hub, "_download", lambda *_: pytest.fail("The Hub was asked."))
    assert cs.capacity(pinned, sentences(8), workers=1).bits == before
    assert hub.pin_revision(pinned.removeprefix("hf:")) == pinned
