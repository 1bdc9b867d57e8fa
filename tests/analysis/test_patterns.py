import csv
import io
import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.relu_states import ReluStates
from concap_scale.models import open_model


def entropy(patterns):
    counts = Counter(map(tuple, patterns)).values()
    return -sum(count / len(patterns) * math.log2(count / len(patterns)) for count in counts)


@pytest.mark.parametrize("seed", range(3))
def test_counts_are_the_naive_ones_and_bound_the_capacity(trained, seed):
    found, x = analysis.activation_patterns(trained.paths[seed]), torch.from_numpy(trained.x)
    layers = [(trained.models[seed][:end](x) > 0).numpy() for end in (1, 3)]
    for count, on in zip([*found.layers, found.overall], [*layers, np.hstack(layers)], strict=True):
        assert (count.units, count.distinct) == (on.shape[1], len(np.unique(on, axis=0)))
        assert count.bits == pytest.approx(entropy(on))
        given = sum((trained.y == c).mean() * entropy(on[trained.y == c]) for c in range(3))
        assert count.bits_given_target == pytest.approx(given)
    assert [count.name for count in found.layers] == ["1", "3"]
    assert found.bounds_capacity
    assert not found.notes
    assert 0.5 < found.capacity <= found.overall.bits < found.ceiling - 3


def test_a_wide_network_is_flagged_at_the_ceiling(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2), nn.ReLU(), nn.Linear(2, 2))
    run = cs.capacity(model, torch.randn(1100, 8), tmp_path / "run", eval_points=20, workers=1)
    found = analysis.activation_patterns(run, model=model)
    assert [count.at_ceiling for count in (*found.layers, found.overall)] == [True, False, True]
    assert found.overall.distinct == 1100
    assert "uninformative" in str(found)
    with pytest.raises(cs.InputError, match="in memory"):
        analysis.activation_patterns(run)
    with pytest.raises(cs.InputError, match="the weights"):
        analysis.activation_patterns(run, model=nn.Linear(8, 2))


class Around(nn.Module):
    def __init__(self, bend):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.bend, self.last = nn.Linear(3, 10), bend, nn.Linear(10, 2)

    def forward(self, x):
        return self.last(self.bend(self.first(x)))


def gates_of(model, x, layer=None):
    return ReluStates(open_model(model, layer=layer).build(), x[:1])


X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
RELUS = {
    "functional": functional.relu,
    "in place": torch.relu_,
    "module in place": nn.ReLU(inplace=True),
    "clamp": lambda z: z.clamp(min=0),
    "clamp_min": lambda z: z.clamp_min(0),
    "leaky": functional.leaky_relu,
    "leaky in place": nn.LeakyReLU(inplace=True),
    "prelu": nn.PReLU(),
    "batch second": lambda z: z.T.relu().T,
    "residual": lambda z: z.relu() / 2 + z,
    "beside an unused one": lambda z: (z.neg().relu(), z.relu())[1],
}


@pytest.mark.parametrize("form", [*RELUS, "scripted", "exported"])
def test_every_way_of_writing_a_relu_is_read(form):
    model = given = Around(RELUS.get(form, nn.ReLU()))
    if form == "scripted":
        given = torch.jit.script(model)
    if form == "exported":
        given = torch.export.export(model, (torch.from_numpy(X),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    gates = gates_of(given, X)
    (packed,) = gates.read(X)
    np.testing.assert_array_equal(np.unpackbits(packed, axis=1)[:, :10], model.first(torch.from_numpy(X)) > 0)
    assert gates.other_nonlinearities == []


@pytest.mark.parametrize(
    ("bend", "others"),
    [
        (lambda z: z.relu().tanh(), ["Tanh"]),
        (lambda z: z.relu() * z, ["Mul"]),
        (lambda z: z.relu() + z * (z > 1), ["Mul"]),
        (lambda z: z.relu() / (2 + z.sign().detach()), ["Div"]),
        (lambda z: z.relu() * torch.arange(10.0) / 3, []),
        (lambda z: 1 + z.relu() / (z + 9), ["Div"]),
        (lambda z: z.relu().clamp(0, 1), ["Clamp"]),
        (nn.Sequential(nn.ReLU(), nn.LayerNorm(10)), ["NativeLayerNorm"]),
        (nn.Sequential(nn.ReLU(), nn.MaxPool1d(3, 1, 1)), ["MaxPool2DWithIndices"]),
        (nn.Sequential(nn.ReLU(), nn.Unflatten(1, (2, 5)), nn.InstanceNorm1d(2), nn.Flatten()), ["NativeBatchNorm"]),
        (nn.Sequential(nn.Unflatten(1, (1, 10)), nn.Conv1d(1, 1, 3, padding=1), nn.ReLU(), nn.Flatten()), []),
        (nn.Sequential(nn.BatchNorm1d(10), nn.ReLU(), nn.Dropout(), nn.AvgPool1d(3, 1, 1)), []),
    ],
)
def test_whatever_else_bends_is_named(bend, others):
    assert gates_of(Around(bend), X).other_nonlinearities == others


def test_names_and_refusals(iterated):
    shared = nn.ReLU()
    model = nn.Sequential(Around(torch.relu), shared, nn.Linear(2, 2), shared, nn.Linear(2, 2))
    assert gates_of(model, X).names == ["relu(0.first)", "1", "1 #2"]
    assert gates_of(model, X, layer="2").names == ["1"]
    with pytest.raises(cs.InputError, match=r"no ReLU.*Sigmoid"):
        gates_of(Around(nn.Sigmoid()), X)
    with pytest.raises(cs.InputError, match="point by point"):
        gates_of(Around(lambda z: z.flatten().relu().reshape(z.shape)), X)
    with pytest.raises(cs.InputError, match="need a run of a model"):
        analysis.activation_patterns(iterated.paths[0])


def test_patterns_command(concap, trained, tmp_path):
    status, out, _ = concap("patterns", trained.paths[0], "--json", "--plot", tmp_path / "patterns.png")
    assert status == 0
    assert (tmp_path / "patterns.png").read_bytes().startswith(b"\x89PNG")
    overall = list(csv.DictReader(io.StringIO(concap("patterns", trained.paths[0], "--csv")[1])))[-1]
    assert float(overall["entropy"]) == json.loads(out)["overall"]["bits"]
    assert float(overall["capacity"]) == trained.results[0].bits
