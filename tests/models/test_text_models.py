"""The values of tiny text classifiers, against tangents that are taken one unpadded text at a time."""

import copy
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import concap_scale as cs
from concap_scale.data.contents import Selection
from concap_scale.data.points import open_points
from concap_scale.errors import ConcapWarning, InputError
from concap_scale.models import open_encoder
from tests.models.support import NO_DOUBTS, save_text_classifier, sentences

pytestmark = NO_DOUBTS

TEXTS = sentences(12)
COMMON = {"vocab_size": 17, "num_labels": 3, "pad_token_id": 0}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    return f"hf:{folder}", *save_text_classifier(folder)


def gpt2(**changes):
    return transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, initializer_range=0.5, **COMMON | changes)


def saved(folder, config, tokenizer, side="right"):
    torch.manual_seed(0)
    module = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    module.save_pretrained(folder)
    names = ["input_ids", "attention_mask"]
    options = {"pad_token": "[PAD]", "padding_side": side, "model_input_names": names}
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return module


def naive_bits(module, embedding, tokenizer):
    points = embedding(tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids).detach()
    labels = []
    for one in TEXTS:
        ids = tokenizer(one, return_tensors="pt").input_ids

        def logits(z, ids=ids):
            with embedding.register_forward_hook(lambda *_: z[None]):
                return module(ids).logits[0]

        x = embedding(ids)[0].detach()
        slopes = torch.autograd.functional.jacobian(logits, x).flatten(1)
        labels.append((logits(x) + (points[:, : len(x)] - x).flatten(1) @ slopes.T).argmax(1).numpy())
    agreement = (np.array(labels)[:, None] == np.array(labels)).sum(2)
    shares = np.linalg.eigvalsh(agreement / agreement.trace()).clip(1e-300)
    bits = -(shares * np.log2(shares)).sum()
    assert bits > 0.1
    return pytest.approx(bits, abs=1e-5)


def bits(model, data, **options):
    return cs.capacity(model, data, workers=1, **options).bits


@pytest.mark.parametrize(("side", "pad"), [("left", 0), ("right", 4), ("right", None)])
def test_the_value_does_not_depend_on_how_the_model_was_saved_to_pad(text, tmp_path, side, pad):
    module = saved(tmp_path, gpt2(pad_token_id=pad), text[2], side)
    assert bits(f"hf:{tmp_path}", TEXTS, max_length=14) == naive_bits(module, module.transformer.wte, text[2])


def padded(tokenizer, side):
    tokens = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="np")
    return {key: tokens[key] for key in ("input_ids", "attention_mask")}


@pytest.fixture(scope="module")
def decoder(text, tmp_path_factory):
    """A GPT-2, and its value on the texts when they are padded on the right and masked."""
    module = saved(tmp_path_factory.mktemp("decoder"), gpt2(pad_token_id=0), text[2])
    with warnings.catch_warnings(action="error", category=ConcapWarning):
        return module, bits(module, padded(text[2], "right"))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["masked", "another id", "no mask", "one array", "eval_data", "inputs_embeds"])
def test_any_padding_gives_the_value_of_the_texts(text, decoder, side, form):
    module, expected = decoder
    usual, tokens = padded(text[2], "right"), padded(text[2], side)
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    data, options = {
        "masked": ({"input_ids": ids, "attention_mask": mask}, {}),
        "another id": ({"input_ids": np.where(mask, ids, 4), "attention_mask": mask}, {}),
        "no mask": ({"input_ids": ids}, {}),
        "one array": (ids, {}),
        "eval_data": (usual, {"eval_data": {"input_ids": ids}}),
        "inputs_embeds": ({"inputs_embeds": module.transformer.wte.weight[ids].detach(), "attention_mask": mask}, {}),
    }[form]
    if form == "inputs_embeds":  # Without ids the model pools at the last position, which is padding.
        with pytest.raises(InputError, match="when its padding is removed"):
            bits(module, data)
    else:
        assert bits(module, data, **options) == pytest.approx(expected, abs=1e-9)


def test_padding_with_an_id_that_nothing_names_is_refused(text):
    ids = text[2](["a fine warm film"] * 12 + ["dull"] * 4, padding=True, return_tensors="np")["input_ids"]
    with pytest.raises(InputError, match=r"padded with 4.*--accept padding_without_mask"):
        bits(text[1], {"input_ids": np.where(ids, ids, 4)})


@pytest.mark.parametrize("where", ["data", "eval_data"])
def test_a_failure_in_a_later_row_names_it(text, where):
    good, bad = (dict(text[2](TEXTS, padding=True, return_tensors="np", return_token_type_ids=False)) for _ in "ab")
    bad["input_ids"][9, 1] = 99
    with pytest.raises(InputError, match=r"fails at (row|point) 9 .*vocabulary"):
        bits(text[1], **{"data": good, where: bad})


def test_texts_are_cut_to_the_positions_that_roberta_has(text, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    module = saved(tmp_path, transformers.RobertaConfig(max_position_embeddings=16, **sizes, **COMMON), text[2])
    assert open_encoder(f"hf:{tmp_path}").longest(["very " * 50]) == 15
    module(torch.full((1, 15), 5))
    with pytest.raises((IndexError, RuntimeError)):
        module(torch.full((1, 16), 5))


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_an_encoder_decoder_is_measured_from_its_encoder_only_if_that_is_accepted(text, tmp_path, kind):
    options = COMMON | {"d_model": 8, "eos_token_id": 3, "decoder_start_token_id": 0}
    if kind == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        options |= {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
        config = transformers.BartConfig(init_std=0.5, **options)
    else:
        config = transformers.T5Config(d_kv=4, d_ff=8, num_layers=1, num_heads=2, **options)
    module = saved(tmp_path, config, text[2])
    expected = naive_bits(
        module, (module.model if kind == "bart" else module.transformer).encoder.embed_tokens, text[2]
    )
    with pytest.raises(InputError, match="goes around"):  # The decoder reads the text too.
        bits(f"hf:{tmp_path}", TEXTS)
    with warnings.catch_warnings(action="ignore", category=ConcapWarning):
        assert bits(f"hf:{tmp_path}", TEXTS, max_length=14, accept="bypassed_layer") == expected


def test_xlnet_is_refused_since_it_pools_at_the_padding(text, tmp_path):
    saved(tmp_path, transformers.XLNetConfig(d_model=8, n_layer=1, n_head=2, d_inner=8, **COMMON), text[2])
    with pytest.raises(InputError, match="when its padding is removed"):
        bits(f"hf:{tmp_path}", TEXTS)


@pytest.mark.parametrize("selection", [Selection(), Selection(limit=7)])
def test_texts_with_labels_in_any_container(text, selection):
    import datasets

    labels, encoder = np.arange(len(TEXTS)) % 3, open_encoder(text[0])
    pairs = list(zip(TEXTS, labels.tolist(), strict=True))
    dicts = [{"idx": i, "sentence": one, "label": text[1].config.id2label[k]} for i, (one, k) in enumerate(pairs)]
    stream = datasets.Dataset.from_list(dicts).to_iterable_dataset()
    n = selection.limit or len(TEXTS)
    expected = text[2](TEXTS[:n], padding=True)["input_ids"]
    loaders = [DataLoader(pairs, 5), DataLoader(dicts, 5), iter(pairs), stream]
    for source in [(TEXTS, labels), (TEXTS, list(labels)), pairs, dicts, *loaders]:
        with open_points(source, selection=selection, encoder=encoder, classes=["bad", "fair", "good"]) as points:
            np.testing.assert_array_equal(points.read_named(0, n)["input_ids"], expected)
            np.testing.assert_array_equal(points.targets, labels[:n])
