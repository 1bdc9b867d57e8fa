"""Each baseline against its plain definition."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune

import concap_scale as cs

X = torch.randn(150, 1, 4, 4, generator=torch.Generator().manual_seed(0))
QUICK = {"device": "cpu", "workers": 2, "context": False, "sharpness": True}
pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")


def network(n_outputs=4):
    torch.manual_seed(n_outputs)
    module = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, n_outputs))
    module[-1].bias.data -= module.eval()(X).detach().mean(0)
    return module


def scores_of(logits):
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def targets_of(module):
    """Its own predictions, of which one in 25 is made wrong."""
    scores = scores_of(module(X))
    targets = scores.argmax(1)
    targets[::25] = (targets[::25] + 1) % scores.shape[1]
    return targets


def plain_sharpness(module, x, y, pick):
    rises, order = [], np.random.default_rng(0).permutation(len(x))[:512]
    for draw in range(16):
        rows = order[draw::16]
        for sign in (1, -1):
            noisy, generator = copy.deepcopy(module), torch.Generator().manual_seed(draw)
            for weight in noisy.parameters():
                weight.data *= 1 + sign * 0.05 * torch.randn(weight.shape, generator=generator)
            before, after = (scores_of(pick(one(x[rows]))).double() for one in (module, noisy))
            rises += (
                cross_entropy(after, y[rows], reduction="none") - cross_entropy(before, y[rows], reduction="none")
            ).tolist()
    return np.mean(rises)


def plain_baselines(module, y, outputs=slice(None), start=0):
    """`y` numbers the chosen outputs, and is -1 at a point that has no target among them."""

    def pick(logits):
        return logits[:, outputs]

    features = module[:start](X).detach()
    jacobians = torch.stack([torch.func.jacrev(lambda z: pick(module[start:](z[None]))[0])(z) for z in features])
    jacobians = jacobians.flatten(2).double().detach()
    if jacobians.shape[1] > 1:
        jacobians -= jacobians.mean(1, keepdim=True)
    x, y = X[y >= 0], y[y >= 0]
    scores = scores_of(pick(module(x))).double().detach()
    leads = [row[own] - max(np.delete(row, own)) for row, own in zip(scores.numpy(), y.tolist(), strict=True)]
    return {
        "inverse_margin": 1 / np.percentile(leads, 10),
        "loss": cross_entropy(scores, y).item(),
        "log_weight_norm": (module[0].weight.norm().log() + module[-1].weight.norm().log()).item(),
        "jacobian_norm": jacobians.norm(dim=(1, 2)).mean().item(),
        "sharpness": plain_sharpness(module, x, y, pick),
    }


@pytest.mark.parametrize("n_outputs", [1, 4, 20])
@pytest.mark.parametrize(
    "route", [{"keep_concepts": True}, {"keep_concepts": False}, {"keep_concepts": False, "kernels": "torch"}]
)
def test_each_baseline_equals_its_definition(n_outputs, route):
    module = network(n_outputs)
    y, before = targets_of(module), copy.deepcopy(module.state_dict())
    found = cs.capacity(module, X, targets=y, **route, **QUICK).baselines
    assert found == pytest.approx(plain_baselines(module, y), rel=5e-4)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_baselines_at_a_layer_of_some_outputs_and_without_every_target():
    module = network()
    y = targets_of(module)
    y[1::7] = -1
    found = cs.capacity(module, X, targets=y, layer="1", outputs=[1, 3], **QUICK).baselines
    among = torch.where(y == 1, 0, torch.where(y == 3, 1, -1))
    assert found == pytest.approx(plain_baselines(module, among, [1, 3], start=2), rel=5e-4)


def test_targets_and_sharpness_join_a_finished_run(tmp_path):
    module, options = network(), QUICK | {"sharpness": False}
    y = targets_of(module)
    first = cs.capacity(module, X, tmp_path / "run", **options).baselines
    assert [name for name, value in first.items() if value] == ["log_weight_norm", "jacobian_norm"]
    assert cs.capacity(module, X, tmp_path / "run", targets=y, **options).baselines["sharpness"] is None
    cs.capacity(module, X, tmp_path / "run", targets=y, **QUICK)
    assert cs.open_run(tmp_path / "run").result.baselines == pytest.approx(plain_baselines(module, y), rel=5e-4)


def test_a_baseline_that_is_undefined_is_none():
    module = nn.Sequential(network(), nn.Linear(4, 4))
    module.unused = nn.Parameter(torch.zeros(2, 2))
    found = cs.capacity(module, X, targets=torch.arange(150) % 4, **QUICK).baselines
    assert [name for name, value in found.items() if value is None] == ["inverse_margin", "log_weight_norm"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_the_norm_is_that_of_the_weight_that_a_hook_makes(wrap):
    module = network().eval()
    wrap(module[0])
    for parameter in module.parameters():
        parameter.data *= 2  # The weight that the hook last made is now stale.
    found = cs.capacity(module, X, **QUICK).baselines["log_weight_norm"]
    module(X)
    assert found == pytest.approx((module[0].weight.norm() * module[-1].weight.norm()).log().item(), rel=1e-5)


def test_a_tiny_loss_keeps_its_digits():
    module = nn.Linear(2, 2, bias=False)
    module.weight.data = 50 * torch.eye(2)
    assert cs.capacity(module, torch.eye(2), targets=[0, 1]).baselines["loss"] == pytest.approx(np.exp(-50), abs=0)


def test_the_gaps_error_is_that_of_two_proportions():
    module = network()
    y = targets_of(module)
    result = cs.capacity(module, X[:100], targets=y[:100], test_data=X[75:], test_targets=y[75:], **QUICK)
    assert result.gap_error == pytest.approx((0.04 * 0.96 / 100 + 0.04 * 0.96 / 75) ** 0.5)
