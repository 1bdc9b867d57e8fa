"""Whole-number weights: with points in eighths, float32 is exact and every machine finds the same labels."""

import torch


class Gated(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden, self.last = torch.nn.Linear(4, width), torch.nn.Linear(width, 4)
        for seed, parameter in enumerate(self.parameters()):
            values = [(7 * k * k + 5 * k + 3 * seed) % 11 - 5 for k in range(parameter.numel())]
            parameter.data = torch.tensor(values, dtype=torch.float32).reshape(parameter.shape)

    def forward(self, pixels, gate):
        return self.last(self.hidden(pixels * gate).relu())
