"""The paper's networks. At `scale = 1` and 48 x 48 pixels they have the sizes that it reports."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import nn

from concap_scale.experiments.settings import Architecture

Shape = tuple[int, ...]
Activation = Callable[[], nn.Module]


def mlp(widths: Sequence[int], activation: Activation = nn.ReLU) -> nn.Sequential:
    """Build fully connected layers from `widths[0]` inputs to `widths[-1]` logits."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def choose_units(parameters: int, depth: int, n_inputs: int, n_outputs: int) -> int:
    """Find the width U at which `depth` hidden layers come nearest to `parameters`, by solving a U^2 + b U = c."""
    a, b, c = depth - 1, n_inputs + depth + n_outputs, max(1, parameters - n_outputs)
    return max(1, round(2 * c / (b + math.sqrt(b * b + 4 * a * c))))


def _scale_width(width: int, scale: float) -> int:
    return max(1, round(width * scale))


def _build_two_conv(shape: Shape, scale: float) -> tuple[list[nn.Module], list[int]]:
    (channels, side, _), filters = shape, _scale_width(32, scale)
    layers: list[nn.Module] = []
    for n_in in (channels, filters):
        layers += [nn.Conv2d(n_in, filters, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    return layers, [filters * math.ceil(side / 4) ** 2, _scale_width(512, scale)]


def _build_vgg16(shape: Shape, scale: float) -> tuple[list[nn.Module], list[int]]:
    channels, side, _ = shape
    layers: list[nn.Module] = []
    for width, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            layers += [nn.Conv2d(channels, _scale_width(width, scale), 3, padding=1), nn.ReLU()]
            channels = _scale_width(width, scale)
        if side > 1:  # An image under 32 pixels wide is down to one pixel before the fifth pooling.
            layers.append(nn.MaxPool2d(2))
            side //= 2
    return layers, [channels * side**2, *[_scale_width(4096, scale)] * 2]


def _conv_and_norm(n_in: int, n_out: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(n_in, n_out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(n_out)]


class _Bottleneck(nn.Module):
    def __init__(self, n_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_conv_and_norm(n_in, width, 1, stride),
            nn.ReLU(),
            *_conv_and_norm(width, width, 3),
            nn.ReLU(),
            *_conv_and_norm(width, 4 * width, 1),
        )
        same_shape = stride == 1 and n_in == 4 * width
        self.shortcut = nn.Sequential(*([] if same_shape else _conv_and_norm(n_in, 4 * width, 1, stride)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def _build_resnet101(shape: Shape, scale: float) -> tuple[list[nn.Module], list[int]]:
    channels = _scale_width(64, scale)
    layers = [*_conv_and_norm(shape[0], channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    for width, repeats, stride in ((64, 3, 1), (128, 4, 2), (256, 23, 2), (512, 3, 2)):
        for block in range(repeats):
            layers.append(_Bottleneck(channels, _scale_width(width, scale), 1 if block else stride))
            channels = 4 * _scale_width(width, scale)
    return [*layers, nn.AdaptiveAvgPool2d(1)], [channels]


_CONVOLUTIONAL = {"2conv": _build_two_conv, "vgg16": _build_vgg16, "resnet101": _build_resnet101}


def _stack_layers(settings: Architecture, shape: Shape, n_outputs: int) -> nn.Sequential:
    features: list[nn.Module] = []
    if settings.kind == "mlp":
        n_inputs, depth = math.prod(shape), settings.depth
        units = choose_units(settings.parameters, depth, n_inputs, n_outputs) if settings.parameters else settings.units
        widths = [n_inputs, *[units] * depth]
    else:
        features, widths = _CONVOLUTIONAL[settings.kind](shape, settings.scale)
    activation = nn.Sigmoid if settings.activation == "sigmoid" else nn.ReLU
    return nn.Sequential(*features, nn.Flatten(), *mlp([*widths, n_outputs], activation))


def build(settings: Architecture, shape: Shape, n_outputs: int, seed: int = 0) -> nn.Sequential:
    """Build a network for points of `shape`, without drawing from torch's global generator."""
    with torch.device("meta"):
        network = _stack_layers(settings, shape, n_outputs)
    generator = torch.Generator().manual_seed(seed)
    draw = nn.init.kaiming_normal_ if settings.init == "he" else nn.init.xavier_uniform_
    for layer in network.to_empty(device="cpu").modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            draw(layer.weight, generator=generator)
            layer.weight.data *= settings.init_scale
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    for block in network:
        if isinstance(block, _Bottleneck) and settings.init == "he":
            # Each block starts as its shortcut. Otherwise 101 layers need far more steps than a preset takes.
            nn.init.zeros_(block.branch[-1].get_parameter("weight"))
    return network
