import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from concap_scale.errors import InputError
from concap_scale.models import check_model, open_model
from tests.models.support import NO_DOUBTS, X

pytestmark = NO_DOUBTS


class Residual(nn.Module):
    """Adds `branch(layers, hidden)` to its hidden layer."""

    def __init__(self, branch):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(6, 16), nn.Linear(16, 3)
        self.layers, self.branch = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), branch

    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden + self.branch(self.layers, hidden))


class Encoder(nn.Module):
    def __init__(self, nested=True):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)

    def forward(self, x):
        x = x.flatten(1, 2)
        return self.head(self.encoder(self.embed(x), src_key_padding_mask=(x == 0).all(-1)).mean(1))


def deep(activation, depth, gain=1.0):
    layers = [nn.Linear(64 if level == 0 else 24, 24) for level in range(depth)]
    for layer in layers:
        layer.weight.data *= gain
    return nn.Sequential(nn.Flatten(), *(part for one in layers for part in (one, activation())), nn.Linear(24, 3))


def pooled():
    stage = [nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stage, nn.Conv2d(4, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3))


def with_huge_bias():
    module = deep(nn.ReLU, 1)
    module[-1].bias.data += 1e6
    return module


ORDINARY = [
    lambda: deep(nn.ReLU, 8, gain=2.5),
    lambda: deep(nn.Sigmoid, 3),
    lambda: deep(nn.Sigmoid, 2, gain=30),
    lambda: deep(nn.Hardtanh, 2),
    pooled,
    with_huge_bias,
    Encoder,
]


def images(seed, amplitude):
    """Three images on a flat background, whose ties and zeros put them on kinks."""
    rows = amplitude * np.random.default_rng(seed).uniform(-1, 1, (3, 1, 8, 8)).astype(np.float32)
    rows[:2, :, 5:] = -amplitude * (seed % 2)
    return rows


@pytest.mark.parametrize("build", ORDINARY)
def test_ordinary_networks_raise_no_doubt(build):
    warnings.filterwarnings("ignore", "The model's gradient is zero")  # It is, once every unit saturates.
    for seed, amplitude in enumerate([1e-3, 1, 1, 128, 128]):
        torch.manual_seed(seed)
        assert check_model(open_model(build()), images(seed, amplitude)).n_outputs == 3


@pytest.mark.parametrize(
    "branch",
    [
        lambda layers, h: layers(h.detach()),
        lambda layers, h: torch.no_grad()(layers)(h),
        lambda layers, h: torch.from_numpy(layers(h).detach().numpy()),
        lambda layers, h: 2 * layers(h).detach() - layers(h),
    ],
)
def test_a_branch_that_autograd_cannot_see_is_refused(branch):
    for layer, amplitude in [(None, 1), (None, 128), ("first", 1)]:
        with pytest.raises(InputError, match="finite differences"):
            check_model(open_model(Residual(branch), layer=layer), amplitude * X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize_per_tensor")
def test_a_quantised_branch_is_named():
    module, quantise = Residual(lambda layers, h: layers(h)), torch.ao.quantization.quantize_dynamic
    with pytest.raises(InputError, match="before quantisation"):
        check_model(open_model(quantise(module, {"layers"}, dtype=torch.qint8)), X)
    with pytest.raises(
        InputError, match=r"finite differences.*quantisation"
    ):  # This kind leaves no trace in the graph.
        check_model(open_model(quantise(module, {"layers"}, dtype=torch.float16)), X)


def test_a_padding_mask_gives_the_outputs_of_the_plain_path():
    stock, plain, rows = Encoder(), Encoder(nested=False).eval(), images(0, 1)
    plain.load_state_dict(stock.state_dict())
    logits = open_model(stock).build().forward(rows)[0]
    np.testing.assert_allclose(logits, plain(torch.tensor(rows)).detach(), atol=1e-5)
    assert stock.encoder.use_nested_tensor


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpoints(reentrant):
    model = open_model(Residual(lambda layers, h: checkpoint(layers, h, use_reentrant=reentrant)))
    check_model(model, X)
    expected = open_model(Residual(lambda layers, h: layers(h))).build().tangents(X)
    np.testing.assert_allclose(model.build().tangents(X).weights, expected.weights, atol=1e-6)


@pytest.mark.parametrize(
    ("branch", "advice"),
    [(lambda layers, h: layers.absent(h), "plain PyTorch"), (lambda layers, h: h.tanh().mul_(2), "overwrites")],
)
def test_advice_fits_the_cause(branch, advice):
    with pytest.raises(InputError, match=advice) as refusal:
        check_model(open_model(Residual(branch)), X)
    assert "--input-shape" not in str(refusal.value)
