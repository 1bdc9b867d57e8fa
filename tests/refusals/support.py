"""A trained network with its data, and the two outcomes that an input may have."""

import functools
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import concap_scale as cs
from testkit import naive

X = np.random.default_rng(0).standard_normal((96, 6), np.float32)
Y = np.sin(3 * X @ np.random.default_rng(1).standard_normal((6, 3)) / 6**0.5).argmax(1)
PIXELS = (128 + 30 * X).clip(0, 255).astype(np.uint8)
UNSCALE = {"scale": 1 / 30, "shift": -128 / 30}  # takes PIXELS back to X, up to rounding


def perceptron(n_inputs=6, n_outputs=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(n_inputs, 48), nn.ReLU(), nn.Linear(48, n_outputs))


@functools.cache
def trained():
    """It gives every point of X and of PIXELS its class in Y."""
    network = perceptron()
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(torch.tensor(X)), torch.tensor(Y)).backward()
        optimiser.step()
    return network.eval()


def definition(module, points=X):
    return pytest.approx(naive.capacity(naive.labels(module, points)), abs=1e-3)


def measure(model, data=X, out=None, **options):
    with warnings.catch_warnings(action="ignore", category=cs.ConcapWarning):
        return cs.capacity(model, data, out, **{"workers": 1, "context": False} | options)


def clear(model, data=X, **options):
    """The result of an input that needs neither --accept nor a doubt."""
    result = measure(model, data, **options)
    assert result.doubts == ()
    return result


def refused(model, data=X, **options):
    """The refusal of an input, which leaves nothing behind."""
    with pytest.raises(cs.InputError) as error:
        measure(model, data, **options)
    assert not hasattr(error.value, "__notes__")
    return error.value


def image_folder(root, names, chosen=slice(None)):
    for row in np.arange(len(X))[chosen]:
        (root / names[Y[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row].reshape(2, 3)).save(root / names[Y[row]] / f"{row:03}.png")
    return root


class Applied(nn.Module):
    """Returns `function(self, x)`, which may use the given layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)
