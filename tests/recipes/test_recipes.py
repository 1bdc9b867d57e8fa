"""Runs the code of the recipes and of the tutorial as it is written, and holds each value against the definition."""

import os
import random
import re
import runpy
import shlex
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.cli import app
from testkit import forks, naive, pretrained
from testkit.pretrained import IMAGE_MODEL, TEXT_MODEL, labels_of
from tests.models.support import NO_DOUBTS, save_image_classifier, save_text_classifier, sentences

pytestmark = NO_DOUBTS

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = dict(section.split("\n", 1) for section in (DOCS / "recipes.md").read_text("utf-8").split("\n## ")[1:])
SECTIONS["tutorial"] = (DOCS / "tutorial.md").read_text("utf-8")
X = 3 * np.random.default_rng(0).standard_normal((30, 4), np.float32)


def concap(line):
    """Runs a line as a shell would, in this process."""
    program, *words = shlex.split(line)
    if program == "python":
        runpy.run_path(words[0])
        return
    expanded = [sorted(map(str, Path().glob(word))) if "*" in word else [word] for word in words]
    assert not app([word for found in expanded for word in found], standalone_mode=False), line


def follow(title, **scope):
    """Runs a section's blocks in order. One that begins with a file's name is saved as that file."""
    for language, code in re.findall(r"```(\w*)\n(.*?)```", SECTIONS[title], re.DOTALL):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, scope)
        elif language != "text":
            for line in code.replace("\\\n", "").splitlines():
                concap(line)
    return scope


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))


def assert_capacity(bits, module, x=X):
    assert 0.1 < bits == pytest.approx(naive.capacity(naive.labels(module, x)), abs=1e-6)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def test_hugging_face_text_at_two_paddings_and_across_a_kill(tmp_path, monkeypatch):
    module, tokenizer = save_text_classifier(TEXT_MODEL)  # A folder of the model's name stands in for the Hub.
    texts = sentences(80)
    expected = pretrained.unpadded_labels(module, tokenizer, texts)
    pd.DataFrame({"sentence": texts, "label": expected.diagonal()}).to_parquet("reviews.parquet")
    follow("Hugging Face text")
    np.testing.assert_array_equal(labels_of("reviews.zarr"), expected)
    result = cs.open_run("reviews.zarr").result
    assert 0.1 < result.bits == pytest.approx(naive.capacity(expected), abs=1e-6)
    assert result.class_names == {0: "bad", 1: "fair", 2: "good"} and result.accuracy == 1

    flags = ["--model", f"hf:{TEXT_MODEL}", "--data", "reviews.parquet", "--text-column", "sentence"]
    pretrained.run_until_killed(1, *flags, "--max-length", 16, "--out", "wide.zarr")
    wide = tmp_path / "wide.zarr"
    assert [(stage.done, stage.total) for stage in cs.open_run(wide).stages() if stage.name == "concepts"] == [(1, 2)]
    monkeypatch.chdir("/")
    concap(f"concap resume {shlex.quote(str(wide))}")
    assert cs.open_run(wide).array("features").shape == (80, 16 * 8)
    np.testing.assert_array_equal(labels_of(wide), expected)


def test_hugging_face_images_equal_a_slicing_wrapper():
    module, processor = save_image_classifier(IMAGE_MODEL)
    pixels = np.stack(processor(pretrained.save_crops(Path("photos"), 200))["pixel_values"])
    follow("Hugging Face images")
    result = cs.open_run("photos.zarr").result
    assert_capacity(result.bits, pretrained.sliced(module, [0, 217, 482]), pixels)
    assert result.class_names[217] == "kind 217" and any("outputs" in note for note in result.notes)


def test_timm_gives_the_value_of_plain_timm():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    config = {"input_size": (3, 24, 24), "crop_pct": 0.7, "mean": (0.6, 0.4, 0.2)}
    module = timm.create_model("test_resnet", pretrained_cfg_overlay=config, zero_init_last=False).eval()
    module.fc.bias.data.zero_()
    timm.models._hub.save_for_hf(module, "timm/resnet18.a1_in1k")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    pixels = np.stack([transform(crop) for crop in pretrained.save_crops(Path("photos"), 200)])
    follow("timm")
    np.testing.assert_array_equal(cs.open_run("timm.zarr").array("points")[:].reshape(pixels.shape), pixels)
    module.register_forward_hook(lambda _module, _inputs, logits: logits[:, [0, 217, 482]])
    assert_capacity(cs.open_run("timm.zarr").result.bits, module, pixels)


def test_a_torchvision_checkpoint():
    torchvision = pytest.importorskip("torchvision")
    Path("photos").mkdir()
    crops = pretrained.save_crops(Path("photos/near"), 150) + pretrained.save_crops(Path("photos/wide"), 250)
    transform = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    pixels = torch.stack([transform(crop) for crop in crops])
    torch.manual_seed(0)
    module = torchvision.models.resnet18(num_classes=2).eval()
    with torch.no_grad():
        module.fc.bias -= module(pixels).mean(dim=0)
        predicted = module(pixels).argmax(dim=1)
    torch.save(module.state_dict(), "resnet18.pt")
    with warnings.catch_warnings(action="ignore", category=cs.ConcapWarning):  # The network is untrained.
        result = follow("A torchvision checkpoint")["result"]
    assert_capacity(result.bits, module, pixels.numpy())
    assert result.accuracy == np.mean(predicted.numpy() == np.repeat([0, 1], 8))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_linear_probe(n_classes):
    backbone, y = perceptron()[:2].requires_grad_(False), np.abs(X[:, :n_classes]).argmax(axis=1)
    scope = follow("A linear probe", backbone=backbone, x=torch.tensor(X), y=y)
    assert_capacity(scope["result"].bits, nn.Sequential(backbone, scope["head"]))
    assert scope["result"].accuracy == scope["probe"].score(scope["features"], y)
    assert cs.capacity(scope["head"], scope["features"]).bits == pytest.approx(0, abs=1e-9)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(action="ignore", category=cs.ConcapWarning):
        found = follow("tutorial")["found"]
    network, result = sys.modules.pop("net").build(32), found.results[found.names.index("width32-scale4-seed0.pt")]
    network.load_state_dict(torch.load("nets/width32-scale4-seed0.pt"))
    assert result.bits == pytest.approx(naive.capacity(naive.labels(network, np.load("train.npz")["x"])), abs=1e-3)
    assert result.bits == pytest.approx(4.88, abs=0.4)
    assert found.measures["capacity"].interval[0] > 0.15
    for name in ("sharpness", "jacobian_norm"):
        low, high = found.measures[name].difference_interval
        assert low < -0.1 and high > 0.1
    assert all(Path(name).stat().st_size for name in ("layers.png", "gap.png", "report.html"))
    printed, shown = capsys.readouterr().out, "".join(re.findall(r"```text\n(.*?)```", SECTIONS["tutorial"], re.DOTALL))
    assert all(f"\n{line.split('  ')[0]}  " in f"\n{printed}" for line in shown.splitlines())


def test_a_notebook():
    scope = follow("A notebook", model=perceptron())
    assert_capacity(scope["profile"].bits[0], perceptron())
    assert f"{scope['profile'].bits[0]:.4f}</td>" in scope["profile"]._repr_html_()
    assert scope["figure"]._repr_png_().startswith(b"\x89PNG")


def test_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    module = perceptron()
    follow("TensorBoard", model=module, train_one_epoch=lambda model: model[0].bias.data.add_(0.5))
    first, last = events.EventAccumulator("logs").Reload().Scalars("capacity/bits")
    assert (first.step, last.step) == (1, 2)
    assert_capacity(last.value, module)


def test_a_data_frame():
    module, x = perceptron(), np.column_stack([X[:, :3], X[:, 3] > 0]).astype(np.float32)
    predicted = module(torch.tensor(x)).argmax(dim=1).numpy()
    species = pd.Categorical.from_codes(predicted, ["wren", "crow", "lark"])
    columns = {"id": np.arange(30), "a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "ringed": X[:, 3] > 0}
    result = follow("A DataFrame", model=module, frame=pd.DataFrame(columns | {"species": species}))["result"]
    assert_capacity(result.bits, module, x)
    assert result.accuracy == 1


@pytest.mark.filterwarnings("ignore:::lightning.*")
def test_lightning(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(list(zip(X, X[:, :3].argmax(axis=1), strict=True)), batch_size=10)
    scope = follow("Lightning", loader=loader)
    del sys.modules["net"]
    during, after = scope["capacity"].tracker.history, cs.analysis.open_history("history")
    assert during.steps == after.steps == [3, 6]
    np.testing.assert_allclose(during.bits, after.bits, atol=1e-9)
    assert_capacity(cs.open_run("last.zarr").result.bits, scope["Net"].load_from_checkpoint("checkpoints/last.ckpt"))
    assert during.bits[0] != during.bits[1] == pytest.approx(cs.open_run("last.zarr").result.bits)


def keras_recipe():
    os.environ["KERAS_HOME"] = "."
    random.seed(0)  # Keras draws its initial weights from this generator.
    scope, twin = follow("Keras 3"), perceptron()
    for parameter, values in zip(twin.parameters(), scope["model"].get_weights(), strict=True):
        parameter.data = torch.tensor(values.T)
    assert_capacity(scope["result"].bits, twin)


def jax_recipe():
    import jax

    twin = perceptron()
    a, b, c, d = (jax.numpy.array(parameter.detach().numpy()) for parameter in twin.parameters())
    follow("JAX", f=lambda x: c @ jax.nn.relu(a @ x + b) + d)
    assert_capacity(cs.open_run("tangents.zarr").result.bits, twin)


@pytest.mark.parametrize("recipe", [keras_recipe, jax_recipe])
def test_in_a_process_of_its_own(recipe):
    """These libraries start threads and change settings that would outlast the test."""
    process = forks.start(recipe)
    assert forks.first_to_end([process])
    process.join()
    assert process.exitcode == 0
