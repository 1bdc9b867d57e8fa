"""Stage 1 with copies of each point, with groups of outputs, and with tangents labelled where they are made."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.kernels.torch import Leaders
from concap_scale.models import Network, open_model
from concap_scale.models.work import count_work
from testkit import naive
from tests.store import runs

X = np.random.default_rng(0).standard_normal((40, 6), np.float32)
BLOCKS = replace(runs.BLOCKS, copies=4, outputs=8)
ROUTES = {
    "kept": {},
    "on the host": {"keep_concepts": False},
    "in place": {"keep_concepts": False, "kernels": "torch"},
}
each_route = pytest.mark.parametrize("route", ROUTES)


def network(n_outputs=19):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, n_outputs, bias=False)).requires_grad_(False)
    module[2].weight -= module[2].weight.mean(dim=1, keepdim=True)
    return module


def labels_of(folder, module, route, points=X, **options):
    options = {"context": False, **ROUTES[route], **options}
    kernels = options.get("kernels", "numba")
    run = runs.create(folder / "run", BLOCKS, model=module, data=points, **options)
    cs.resume(run, model=module, kernels=kernels)
    return cs.open_run(run).array("labels")[:]


@pytest.mark.parametrize("layer", [None, "0"])
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(("copies", "outputs"), [(4, slice(None)), (32, slice(None)), (4, slice(6)), (2, slice(5, 12))])
def test_copies_and_groups_give_the_slopes_of_one_pass_for_each_output(layer, relative, copies, outputs):
    built = open_model(network()).at_layer(layer).build()
    expected, found = built.tangents(X[:3], relative), built.tangents(X[:3], relative, None, copies, outputs)
    np.testing.assert_allclose(found.weights, expected.weights[:, outputs], atol=1e-6)
    np.testing.assert_allclose(found.logits, expected.logits, atol=1e-6)
    np.testing.assert_allclose(found.features, expected.features, atol=1e-6)


class Gated(nn.Module):
    """Takes its inputs by name, and has room for only so many rows."""

    def __init__(self, most_rows=np.inf):
        super().__init__()
        self.body, self.most_rows = network(), most_rows

    def forward(self, x, gate):
        if len(x) > self.most_rows:
            raise torch.OutOfMemoryError
        return self.body(x * gate)


@pytest.mark.parametrize("most_rows", [np.inf, 9, 3, 1])
def test_other_inputs_are_repeated_too_and_copies_give_way_when_memory_runs_out(most_rows):
    rows = {"x": X[:3], "gate": X[3:6]}
    plain, cramped = (replace(open_model(module), key="x").build() for module in (Gated(), Gated(most_rows)))
    np.testing.assert_allclose(cramped.tangents(rows, copies=8).weights, plain.tangents(rows).weights, atol=1e-6)


def test_a_wide_classifier_takes_few_passes_by_default(monkeypatch):
    module = nn.Sequential(nn.Linear(4096, 64), nn.ReLU(), nn.Linear(64, 1000))
    points, passes, gradient = torch.randn(3, 4096), [], Network.gradient
    monkeypatch.setattr(Network, "gradient", lambda *given, **keep: passes.append(1) or gradient(*given, **keep))
    cs.capacity(module, points, keep_concepts=False, **runs.FAST)
    assert len(passes) < 200  # Most are the checks of the model. One for each output would be about 2,000.


@each_route
@pytest.mark.parametrize("n_outputs", [1, 2, 19, 300])
def test_labels_equal_the_definition(tmp_path, route, n_outputs):
    module = network(n_outputs)
    np.testing.assert_array_equal(labels_of(tmp_path, module, route), naive.labels(module, X))


@pytest.mark.parametrize("kind", ["masked", "far away", "ties"])
@pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
def test_labels_in_place_are_right_where_float32_is_hard_pressed(tmp_path, kind):
    module, points = network(), X
    if kind == "masked":
        module[2].bias = nn.Parameter(torch.tensor([-1e9] + [0.0] * 18))
    if kind == "far away":
        points = X + 1000
        module[0].bias -= 1000 * module[0].weight.sum(dim=1)
    if kind == "ties":
        points = (X > 0).astype(np.float32)
        for parameter in module.parameters():
            parameter.copy_(parameter.sign() * (parameter.abs() > 0.15))
    found = labels_of(tmp_path, module, "in place", points, accept=["gradient_mismatch"], scale=1)
    assert (found != naive.labels(module, points)).sum() <= (2 if kind == "far away" else 0)


@each_route
def test_a_repeated_output_never_wins_though_its_copy_of_the_point_rounds_otherwise(tmp_path, monkeypatch, route):
    module, gradient = network(), Network.gradient
    module[2].weight[2] *= 3
    module[2].weight[[7, 12]] = module[2].weight[2].clone()

    def rounds_by_row(self, logits, features, along, *, keep):
        found = gradient(self, logits, features, along, keep=keep)
        return found * (1 + 3e-7 * (torch.arange(len(found)) % 4))[:, None]

    monkeypatch.setattr(Network, "gradient", rounds_by_row)
    found = set(labels_of(tmp_path, module, route, accept=["saturated_outputs"]).ravel())
    assert 2 in found and not found & {7, 12}


def test_the_guard_catches_a_fault_in_place(tmp_path, monkeypatch):
    challenge = Leaders.challenge

    def skips_the_second_group(self, first_class, *rest):
        if first_class != 9:
            challenge(self, first_class, *rest)

    monkeypatch.setattr(Leaders, "challenge", skips_the_second_group)
    with pytest.raises(cs.InputError, match="differ from the definition"):
        labels_of(tmp_path, network(), "in place")


def test_a_tangent_that_float32_loses_in_place_is_named(tmp_path):
    points = X.copy()
    points[3, 0] = 1e10
    with pytest.raises(cs.InputError, match="cannot resolve the concept at row 3 "):
        labels_of(tmp_path, network(), "in place", points, accept=["fill_value", "saturated_outputs"])


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


def test_a_gradient_that_is_not_finite_in_place_names_its_row(tmp_path):
    points = np.random.default_rng(0).standard_normal((1100, 6), np.float32)
    points[67, 2] = 0
    with pytest.raises(cs.InputError, match="gradient is not finite at row 67 "):
        labels_of(tmp_path, nn.Sequential(Root(), network()), "in place", points, eval_points=8)


class Last(nn.Module):
    def forward(self, found):
        return found[0][:, -1]


@pytest.mark.parametrize(
    ("layers", "shape", "layer", "forward", "backward"),
    [
        ([nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)], (3, 6, 6), None, 128 * 32, 128 * 32),
        ([nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)], (3, 6, 6), "1", 128 * 32, 128 * 5),
        ([nn.LSTM(4, 8, batch_first=True), Last()], (10, 4), None, 10 * 32 * 12, 10 * 32 * 12),
    ],
)
def test_the_flops_are_twice_the_multiplications(layers, shape, layer, forward, backward):
    built = open_model(nn.Sequential(*layers)).at_layer(layer).build()
    forward_flops, backward_flops, operations = count_work(built, np.ones((2, *shape), np.float32))
    assert forward_flops == 2 * forward
    assert backward_flops == pytest.approx(2 * backward, rel=0.05)
    assert operations > 0
