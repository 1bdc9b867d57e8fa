"""Whole-number weights: with points in eighths, float32 is exact and every machine finds the same labels."""

import torch


def build():
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    for seed, parameter in enumerate(network.parameters()):
        values = [(7 * k * k + 5 * k + 3 * seed) % 11 - 5 for k in range(parameter.numel())]
        parameter.data = torch.tensor(values, dtype=torch.float32).reshape(parameter.shape)
    return network
