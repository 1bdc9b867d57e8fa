"""The cells into which P patterns cut the weight space of one perceptron with n weights.

A cell is coded as P bits: bit mu is set if the unit says -1 to pattern mu.
"""

from itertools import combinations
from math import comb

import numpy as np

BLOCK = 8192


def cover_count(n_patterns: int, n_weights: int) -> int:
    """Cover's count of the cells, for patterns in general position."""
    return 2 * sum(comb(n_patterns - 1, i) for i in range(min(n_weights, n_patterns)))


def enumeration_work(n_patterns: int, n_weights: int) -> int:
    """The number of codes that `enumerate_cells` writes."""
    return 2**n_patterns if n_patterns <= n_weights else comb(n_patterns, n_weights - 1) * 2**n_weights


def cell_codes(weights: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """The cell of each row of `weights` (S, n), for `patterns` (P, n)."""
    return ((weights @ patterns.T < 0) @ 2.0 ** np.arange(len(patterns))).astype(np.intp)


def enumerate_cells(patterns: np.ndarray) -> np.ndarray:
    """The sorted codes of all the cells of `patterns` (P, n), which must be in general position.

    Every cell has an edge on which n - 1 of the patterns give a field of 0. Next to that edge those
    patterns take every sign, and the others keep theirs.
    """
    n_patterns, n_weights = patterns.shape
    if n_patterns <= n_weights:
        return np.arange(2**n_patterns)
    subsets = np.array(list(combinations(range(n_patterns), n_weights - 1)))
    choices = (np.arange(2 ** (n_weights - 1)) >> np.arange(n_weights - 1)[:, None]) & 1
    found = np.zeros(2**n_patterns, bool)
    for start in range(0, len(subsets), BLOCK):
        block = subsets[start : start + BLOCK]
        edges = np.linalg.qr(patterns[block].transpose(0, 2, 1), mode="complete").Q[:, :, -1]
        free = 1 << block
        fixed = cell_codes(edges, patterns) & ~free.sum(axis=1)
        found[fixed[:, None] | free @ choices] = True
    return np.flatnonzero(found | found[::-1])  # reversing the table negates the weights


def sample_volumes(patterns: np.ndarray, codes: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """The share of random weight vectors, each taken with its negation, that falls in each cell."""
    hits = np.zeros(len(codes), np.int64)
    position = np.zeros(2 ** len(patterns), np.intp)
    position[codes] = np.arange(len(codes))
    for start in range(0, n_samples, BLOCK):
        weights = rng.standard_normal((min(BLOCK, n_samples - start), patterns.shape[1]))
        hits += np.bincount(position[cell_codes(weights, patterns)], minlength=len(codes))
    return (hits + hits[::-1]) / (2 * n_samples)
