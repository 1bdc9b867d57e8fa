import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from concap_scale.models import open_model, pooling
from concap_scale.models.network import graph_nodes


class Stage(nn.Module):
    """Runs `forward(self, x)` on a convolution and a BatchNorm, and maps the result to three logits."""

    def __init__(self, forward, channels=2, **options):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(channels, 6, **{"kernel_size": 3} | options)
        self.norm, self.head, self.function = nn.BatchNorm2d(6), nn.LazyLinear(3), forward
        for values in (self.norm.weight, self.norm.running_mean):
            values.data.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.head(self.function(self, x).view(len(x), -1))


def usual(self, x):
    return functional.max_pool2d(self.convolution(x).relu_(), 3, 2, 1)


def with_a_skip(self, x):
    units = self.convolution(x).relu()
    return functional.max_pool2d(units, 2) + functional.avg_pool2d(units, 2)


def twice(self, x):
    return usual(self, usual(self, x))


def with_filters_from_the_input(self, x):
    return functional.max_pool2d(functional.conv2d(x, self.convolution.weight * (1 + 0 * x.sum())), 2)


@pytest.mark.parametrize(
    ("forward", "options", "n_sparse"),
    [
        (usual, {"channels": 1, "kernel_size": 5, "padding": 2}, 1),
        (usual, {"channels": 12, "kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 2)}, 1),
        (usual, {"padding": "same", "padding_mode": "reflect"}, 1),
        (usual, {"kernel_size": 1, "stride": 3}, 1),
        (twice, {"channels": 6, "padding": 1}, 2),
        (with_a_skip, {}, 1),
        (lambda self, x: torch.max_pool2d(self.convolution(x), 2, ceil_mode=True).relu_(), {}, 1),
        (lambda self, x: functional.max_pool2d(self.norm(self.convolution(x)).relu(), 2, dilation=2), {}, 1),
        (usual, {"groups": 2}, 0),
        (usual, {"dilation": 2}, 0),
        (lambda self, x: functional.max_pool2d(self.convolution(x).relu(), 2, 1), {}, 0),
        (lambda self, x: functional.max_pool2d(self.convolution(x).mul_(2), 2), {}, 0),
        (lambda self, x: checkpoint(usual, self, x, use_reentrant=False), {}, 0),
        (with_filters_from_the_input, {}, 0),
    ],
)
def test_sparse_pooling_gives_the_gradients_of_plain_autograd(monkeypatch, forward, options, n_sparse):
    monkeypatch.setattr(pooling, "_MIN_PRODUCTS", 0)
    module = Stage(forward, **options).eval()
    x = torch.randn(3, module.convolution.in_channels, 16, 23)
    x[:, :, :7] = -1  # A flat background makes ties in the pool.
    logits = module(x).detach()
    expected = torch.autograd.functional.jacobian(lambda z: module(z).sum(0), x).transpose(0, 1).flatten(2)
    network = open_model(module).build()
    found = network.tangents(x.numpy())
    np.testing.assert_array_equal(found.logits, logits)
    np.testing.assert_allclose(found.weights, expected, atol=1e-6)
    with pooling.SparsePooling():
        names = [node.name() for node in graph_nodes(network.evaluate(x.numpy())[0])]
    assert names.count("_PooledBackward") == n_sparse


def test_a_model_that_differentiates_itself_keeps_plain_autograd(monkeypatch):
    def saliency(self, x):
        return torch.autograd.grad(usual(self, x).square().sum(), x, create_graph=True)[0]

    monkeypatch.setattr(pooling, "_MIN_PRODUCTS", 0)
    module, x = Stage(saliency), torch.randn(2, 2, 10, 10, requires_grad=True)
    expected = torch.autograd.functional.jacobian(lambda z: module(z).sum(0), x).transpose(0, 1).flatten(2)
    np.testing.assert_allclose(open_model(module).build().tangents(x.detach().numpy()).weights, expected, atol=1e-5)


def test_a_torch_without_the_private_call_gives_the_same_tangents(monkeypatch):
    monkeypatch.setattr(pooling, "_MIN_PRODUCTS", 0)
    module, x = Stage(usual), torch.randn(2, 2, 10, 10).numpy()
    module(torch.from_numpy(x))
    network = open_model(module).build()
    expected = network.tangents(x).weights
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    np.testing.assert_allclose(network.tangents(x).weights, expected, atol=1e-6)
