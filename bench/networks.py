"""The networks that the benchmarks train for themselves, on Fashion-MNIST."""

import torch
from torch import nn

from bench.harness import CLASSES, IMAGES, WORK, Network
from concap_scale.data.points import open_points
from concap_scale.data.preprocessing import Preprocessing


def conv():
    """The paper's 2CONV."""
    blocks = [[nn.Conv2d(channels, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)] for channels in (1, 32)]
    return nn.Sequential(
        *blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def small():
    """For 8 x 8 images: stage 1 is cheap, so that N and the budget can be swept."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def load_images(network, limit=None):
    options = {name: value for name, value in network.options().items() if name != "weights"}
    with open_points(IMAGES, CLASSES, preprocessing=Preprocessing(**options)) as points:
        return torch.from_numpy(points.read(0, limit or points.shape[0])), torch.from_numpy(points.targets[:limit])


def train_and_save(module, images, classes, weights, *, epochs, batch_size, rate):
    optimiser = torch.optim.Adam(module.parameters(), rate)
    for batch in torch.cat([torch.randperm(len(images)) for _ in range(epochs)]).split(batch_size):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(images[batch]), classes[batch]).backward()
        optimiser.step()
    WORK.mkdir(exist_ok=True)
    torch.save(module.state_dict(), weights)


def trained(factory):
    weights = WORK / f"{factory.__name__}.pt"
    network = Network(f"{__file__}:{factory.__name__}", str(weights), 8 if factory is small else 28)
    if not weights.exists():
        torch.manual_seed(0)
        train_and_save(factory(), *load_images(network), weights, epochs=2, batch_size=128, rate=1e-3)
    return network
