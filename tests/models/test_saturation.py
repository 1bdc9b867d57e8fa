"""Whatever squashes a model's outputs, the value is that of float64, or the model is refused."""

import numpy as np
import pytest
import torch
from torch import nn

import concap_scale as cs

pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.errors.ConcapWarning", "ignore:.*torch.jit")

POINTS = 2 * np.random.default_rng(0).standard_normal((60, 6), np.float32)


class Ending(nn.Module):
    def __init__(self, last, gain, outputs=4, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 16, bias), nn.ReLU(), nn.Linear(16, outputs, bias))
        self.last, self.gain = last, gain

    def forward(self, x):
        return self.last(self.gain * self.body(x))


def measure(model, points=POINTS):
    """The capacity of the model as it is, and whether that needs --accept."""
    result = cs.capacity(
        model, points, workers=1, context=False, accept=["saturated_outputs", "float32_resolution", "labels_differ"]
    )
    return result.bits, "saturated_outputs" in result.doubt_codes


def float64_bits(module, points):
    x, module = torch.tensor(points).double(), module.double()
    slopes = torch.func.vmap(torch.func.jacrev(lambda row: module(row[None])[0]))(x)
    labels = (module(x)[:, None] + torch.einsum("iud,ind->inu", slopes, x - x[:, None])).argmax(2).numpy()
    shares = np.linalg.eigvalsh((labels[:, None] == labels).sum(2) / labels.size).clip(1e-300)
    return -(shares * np.log2(shares)).sum()


@pytest.mark.parametrize(
    "module",
    [
        Ending(torch.tanh, 30),
        Ending(torch.erf, 10),
        Ending(lambda y: 5 * y.tanh() + 2, 30),
        Ending(lambda y: y.tanh().log_softmax(1), 30),
        Ending(lambda y: y.clamp(-1, 1), 3),
        Ending(torch.relu, 1),
        Ending(lambda y: 100 * y.softmax(1), 1),
        Ending(torch.sigmoid, 1),
        Ending(torch.sigmoid, 1, outputs=1),
        Ending(lambda y: y.tanh().squeeze(), 1, outputs=1),
        Ending(lambda y: y.clamp(min=0), 1, outputs=1),
        Ending(lambda y: torch.cat([1 - y.sigmoid(), y.sigmoid()], 1), 1, outputs=1),
        *(Ending(last(), 1) for last in (nn.Tanh, nn.Softplus, nn.Softsign, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU)),
        *(Ending(last(), 1) for last in (nn.PReLU, nn.Mish, nn.LogSigmoid, nn.Hardsigmoid, nn.ReLU6, nn.SELU)),
    ],
)
def test_squashed_outputs_are_refused(module):
    assert measure(module)[1]


def test_scripts_and_exports_are_judged_alike():
    module, example = Ending(nn.functional.softplus, 1).eval(), (torch.tensor(POINTS[:4]),)
    assert measure(torch.jit.trace(module, example))[1]
    assert measure(torch.export.export(module, example))[1]


def test_one_saturated_point_late_in_the_data_is_found():
    points = POINTS.copy()
    points[57] *= 1000
    assert measure(Ending(lambda y: y.where(y.abs() < 50, 50 * y.sign()), 1), points)[1]


@pytest.mark.parametrize(
    "module",
    [
        Ending(lambda y: y / 0.07, 1),
        Ending(lambda y: 30 * nn.functional.normalize(y + 1).clamp(-1, 1), 1),
        Ending(lambda y: y.log_softmax(1), 100),
        Ending(lambda y: y + 0.5, 0.01),
        Ending(lambda y: y.masked_fill(torch.arange(4) < 2, -1e9), 1),
        Ending(lambda y: y + torch.tensor([1, 1, 2, 3]), 9, bias=False),  # Two tie at zero, but not beside it.
        Ending(lambda y: y * y[:, :1].relu(), 1),  # All its outputs are zero wherever one unit is dead.
    ],
)
def test_other_outputs_give_the_float64_value_with_no_doubt(module):
    points = np.concatenate([POINTS, 0 * POINTS[:1]])
    bits, is_doubted = measure(module, points)
    assert not is_doubted
    assert bits == pytest.approx(float64_bits(module, points), abs=1e-3)
