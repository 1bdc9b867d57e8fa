"""The definitions, written as plainly as possible, and matrices whose answers are known."""

import copy

import numpy as np


def counts(a, b=None):
    return np.array([((a if b is None else b) == row).sum(axis=1) for row in a])


def sum_by_class(labels, vectors, weights):
    """For each point, the weighted squares of the sums of the vectors of the concepts that give it one class."""
    sums = [[vectors[column == c].sum(axis=0, dtype=float) for c in np.unique(column)] for column in labels.T]
    return np.array([(np.square(of_point) @ weights).sum() for of_point in sums])


def gaussian_kernel(rows):
    rows = np.asarray(rows, float)
    return np.array([np.exp(-((rows - row) ** 2).sum(axis=1) / 2) for row in rows])


def bits(eigenvalues):
    p = eigenvalues[eigenvalues > 0]
    return float(-(p * np.log2(p)).sum())


def spectrum(matrix):
    return np.linalg.eigvalsh(matrix / np.trace(matrix))[::-1]


def capacity(labels):
    return bits(spectrum(counts(labels)))


def labels(module, inputs):
    """H in float64, one Jacobian at a time."""
    import torch

    network = copy.deepcopy(module).double().eval()
    x = torch.as_tensor(np.asarray(inputs), dtype=torch.float64)
    rows = []
    for point in x:
        logits = network(point[None]).detach().reshape(-1)
        jacobian = torch.autograd.functional.jacobian(network, point[None], vectorize=True)
        tangent = logits + (x - point).reshape(len(x), -1) @ jacobian.reshape(len(logits), -1).T
        rows.append(tangent.argmax(dim=1) if len(logits) > 1 else (tangent[:, 0] > 0).long())
    return torch.stack(rows).numpy()


def half_window(n):
    """Labels with a long decaying tail and half their eigenvalues at 0, and those eigenvalues."""
    i = np.arange(n)
    eigenvalues = np.append(0.5, 2 / (n * np.sin(np.pi * i[1::2] / n)) ** 2)
    return ((i - i[:, None]) % n < n // 2).astype(np.uint8), eigenvalues


def walsh(n):
    """Labels with two distinct eigenvalues, on which Lanczos breaks down at its second step."""
    i = np.arange(n)
    return np.bitwise_count(i & i[:, None]) % 2, np.append((n + 1) / (2 * n), np.full(n - 1, 1 / (2 * n)))


def smooth_labels(n, m, n_classes=10, seed=0):
    """Labels like a network's: linear classifiers that drift around a common one."""
    rng = np.random.default_rng(seed)
    drift = np.tanh(rng.normal(size=(n, 6)) @ rng.normal(size=(6, n_classes * 8)))
    classifiers = rng.normal(size=(n_classes, 8)) + 0.5 * drift.reshape(n, n_classes, 8)
    points = rng.normal(size=(8, m))
    return np.array([(weights @ points).argmax(axis=0) for weights in classifiers])


class MemoryCheckpoint(dict):
    load, save = dict.get, dict.__setitem__

    def drop(self, name):
        self.pop(name, None)
