"""Several inputs, chosen outputs, model arguments, 8-bit points and evaluation data, against the definition."""

import numpy as np
import pytest
import torch
import zarr
from PIL import Image
from torch import nn

import concap_scale as cs
from concap_scale.stages import open_store
from testkit import naive
from tests.store import runs
from tests.store.runs import FAST, repair

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
OTHERS = np.random.default_rng(1).normal(size=(50, 4)).astype(np.float32)


def network(width=12, outputs=5, inputs=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs, bias=False))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, values, gate):
        assert gate.dtype == torch.bool
        return self.body(values * gate)


def judged_on(function, points, others):
    """Row i holds the labels that the tangent of `function(i, .)` at point i gives the others."""
    points, others, rows = torch.tensor(points).double(), torch.tensor(others).double(), []
    for i, point in enumerate(points):
        slopes = torch.autograd.functional.jacobian(lambda x, i=i: function(i, x[None])[0], point)
        rows.append((function(i, point[None]) + (others - point) @ slopes.T).argmax(dim=1))
    return torch.stack(rows).numpy()


def labels_of(run):
    return cs.open_run(run).array("labels")[:]


def test_named_inputs_are_frozen_in_their_own_types_and_fingerprinted(tmp_path):
    gate, wide = np.random.default_rng(2).random(X.shape) < 0.7, Gated().double()
    np.savez(tmp_path / "inputs.npz", values=X, gate=gate)
    run = runs.create(tmp_path / "run", model=Gated(), data=tmp_path / "inputs.npz")
    (tmp_path / "inputs.npz").unlink()
    cs.resume(run, model=Gated())
    np.testing.assert_array_equal(labels_of(run), judged_on(lambda i, x: wide(x, torch.tensor(gate[i])), X, X))
    with pytest.raises(cs.InputError, match="Changed: the data"):
        cs.capacity(Gated(), {"values": X, "gate": ~gate}, run, **FAST)


def test_chosen_outputs_keep_the_models_class_numbers(tmp_path):
    model, wide, chosen = network(), network().double(), [1, 3, 4]
    targets = np.array(chosen)[model(torch.tensor(X))[:, chosen].argmax(dim=1).numpy()]
    targets[:4] = 0  # not among the outputs, so these do not count against the accuracy
    result = cs.capacity(model, X, tmp_path, outputs=[4, 1, 3], targets=targets, keep_concepts=False, **FAST)
    np.testing.assert_array_equal(labels_of(tmp_path), judged_on(lambda _, x: wide(x)[:, chosen], X, X))
    assert (result.accuracy, result.outputs, result.doubts) == (1, (1, 3, 4), ())
    assert [entry.target for entry in result.per_class] == np.unique(targets).tolist()
    assert "a different quantity" in result.notes[0]
    with pytest.raises(cs.InputError, match=r"--outputs was \[1, 3, 4\], is now None"):
        cs.capacity(model, X, tmp_path, keep_concepts=False, **FAST)


def test_a_resume_rebuilds_the_model_from_its_recorded_arguments(tmp_path):
    run = runs.create(tmp_path / "run", model=f"{__file__}:network", data=X, model_args=["width=7", "outputs=3"])
    assert cs.resume(run).bits == pytest.approx(naive.capacity(naive.labels(network(7, 3), X)), abs=1e-9)


@pytest.mark.parametrize("layer", [None, "1"])
def test_concepts_are_judged_on_other_points(tmp_path, layer):
    run = runs.finished(tmp_path / "run", model=f"{__file__}:network", data=X, eval_data=OTHERS, layer=layer)
    cut = 2 if layer else 0
    body, head = network()[:cut], network().double()[cut:]
    expected = judged_on(lambda _, x: head(x), *(body(torch.tensor(x)).detach().numpy() for x in (X, OTHERS)))
    np.testing.assert_array_equal(labels_of(run), expected)
    result = cs.open_run(run).result
    assert (result.n_concepts, result.n_points, result.half_points_bits) == (40, 50, None)
    assert result.bits == pytest.approx(naive.capacity(expected), abs=1e-9)
    with pytest.raises(cs.InputError, match="Changed: the evaluation points"):
        cs.capacity(network(), X, run, eval_data=OTHERS[::-1], layer=layer, **FAST)


@pytest.mark.filterwarnings("ignore:The model gives every point")
@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
def test_points_of_8_bits_are_stored_in_8_bits_and_read_as_the_model_gets_them(tmp_path, dtype):
    pixels = np.random.default_rng(0).integers(-100, 100, (40, 5, 6, 3))
    pixels = pixels > 0 if dtype == "bool" else pixels.astype(dtype)
    steps = {"channels_last": True, "scale": 1 / 255, "shift": -0.1, "mean": (0.1, 0.2, 0.3), "std": 0.3}
    options = {"model": network(inputs=90), "input_shape": (90,), **steps, **FAST}
    small = cs.capacity(data=pixels, out=tmp_path / "small", **options)
    assert cs.capacity(data=pixels.astype("f4"), out=tmp_path / "large", **options).bits == small.bits
    read = [cs.open_run(tmp_path / name).array("points")[:] for name in ("small", "large")]
    np.testing.assert_array_equal(*read, strict=True)
    stored = zarr.open(tmp_path / "small", mode="r")
    assert "points" not in stored
    assert stored["points_8bit"].nbytes == pixels.size

    # The same values in a wider container can repair the run.
    runs.flip(tmp_path / "small/points_8bit/c/0/0")
    with pytest.raises(cs.InputError, match="still needs"):
        repair(tmp_path / "small")
    cs.capacity(data=pixels.astype("f4"), out=tmp_path / "small", **options)
    np.testing.assert_array_equal(cs.open_run(tmp_path / "small").array("points")[:], read[1])


@pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
def test_the_names_of_classes_and_files_are_kept(tmp_path):
    names = [f"{animal}/é{k}.png" for animal in ("ant", "bee") for k in (1, 10)]
    for k, name in enumerate(names):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(X[k].reshape(2, 2) * 30 + 100)).save(tmp_path / "images" / name)
    cs.capacity(network(), tmp_path / "images", tmp_path / "run", scale=1 / 255, accept="class_order", **FAST)
    result = cs.open_run(tmp_path / "run").result
    assert result.class_names == {0: "ant", 1: "bee"} == {entry.target: entry.name for entry in result.per_class}
    assert open_store(tmp_path / "run").file_names() == names


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": {"values": X, "gate": X[:30] > 0}}, "30"),
        ({"data": {"values": X, "gates": X > 0}, "model": Gated()}, "gates"),
        ({"outputs": [0, 5]}, "output 5, but the model has 5"),
        ({"outputs": [1, 1]}, "different numbers"),
        ({"eval_data": OTHERS[:, :3]}, r"--eval-data has samples of shape \(3,\)"),
        ({"eval_data": OTHERS * np.nan}, "In --eval-data: The data has NaN"),
        ({"eval_data": OTHERS, "eval_points": 51}, "--eval-points is 51"),
        ({"model": network, "model_args": {"width": nn.ReLU()}}, "only literals"),
        ({"max_length": 8}, "hf:NAME"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, options, cause):
    with pytest.raises(cs.InputError, match=cause):
        cs.capacity(**{"model": network(), "data": X, "out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


class WithoutCudnn(Gated):
    def forward(self, values):
        with torch.backends.cudnn.flags(enabled=False):
            return self.body(values)


def test_a_model_may_use_the_older_flags_of_cudnn():
    assert cs.capacity(WithoutCudnn(), X, workers=1).bits == cs.capacity(network(), X, workers=1).bits
    assert torch.backends.cudnn.allow_tf32
