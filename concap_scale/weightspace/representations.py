"""Sums over the internal representations that give a set of labels, without listing them.

An internal representation is one cell from each branch. Labels are coded like cells: bit mu is set for
the output -1.
"""

from collections.abc import Sequence
from math import comb, prod

import numpy as np

from concap_scale.weightspace.machine import Machine

BLOCK = 2**20
Arrays = Sequence[np.ndarray]


def output_code(machine: Machine, cells: Sequence[int], n_patterns: int) -> int:
    """The labels that a machine gives when each branch is in the given cell."""
    negative = ((np.array(cells)[:, None] >> np.arange(n_patterns)) & 1).sum(axis=0)
    bits = negative % 2 if machine.is_parity else negative >= machine.majority
    return int(bits @ (1 << np.arange(n_patterns)))


def sum_over(machine: Machine, n_patterns: int, label: int, codes: Arrays, values: Arrays) -> tuple[int, np.ndarray]:
    """The exact number of representations with these labels, and the sum over them of prod_l values[l].

    Branch l has the cells `codes[l]`, (C,), and `values[l]` is (V, C): V sums are taken at once.
    """
    if machine.is_parity:
        return _parity_sum(n_patterns, label, codes, values)
    return _committee_sum(machine.majority - 1, n_patterns, [c ^ label for c in codes], values)


def summation_work(machine: Machine, n_patterns: int, n_cells: int) -> float:
    """The expected cost of `sum_over`, in tests of one pair of codes."""
    work = 10.0 * n_patterns * 2**n_patterns * (machine.hidden if machine.is_parity else 1)
    if not machine.is_parity:
        alive = 1.0
        for j in range(1, machine.hidden):
            work += alive * n_cells
            chance = sum(comb(j, wrong) for wrong in range(machine.majority)) / 2**j
            alive = min(j * np.log(n_cells) + n_patterns * np.log(chance), 100)
            alive = float(np.exp(alive))
            work += 100 * alive
    return work


def _table(n_patterns: int, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` (..., C) spread over all the codes: (..., 2^P)."""
    table = np.zeros((*values.shape[:-1], 2**n_patterns), values.dtype)
    table[..., codes] = values
    return table


def _transform(table: np.ndarray, walsh: bool) -> np.ndarray:
    """The Walsh-Hadamard transform of the last axis, or else its sums over supersets. Overwrites `table`."""
    half, spare = table.shape[-1] // 2, np.empty_like(table)
    for _ in range(half.bit_length()):  # each round does the lowest bit and rotates it to the top
        clear, is_set = table[..., 0::2], table[..., 1::2]
        np.add(clear, is_set, out=spare[..., :half])
        spare[..., half:] = clear - is_set if walsh else is_set
        table, spare = spare, table
    return table


def _parity_sum(n_patterns: int, label: int, codes: Arrays, values: Arrays) -> tuple[int, np.ndarray]:
    """The labels are the XOR of the cells, so the sum is an XOR convolution read at one place."""
    signs = 1 - 2 * (np.bitwise_count(np.arange(2**n_patterns) & label) & 1).astype(np.int64)
    # int64 may wrap on the way, as long as the total, 2^P times the count, fits.
    fits = prod(len(c) for c in codes[1:]) << n_patterns < 2**63
    counts, sums = signs if fits else signs.astype(object), signs
    for branch_codes, branch_values in zip(codes, values, strict=True):
        ones = np.ones(len(branch_codes), np.int32)
        counts = counts * _transform(_table(n_patterns, branch_codes, ones), walsh=True)
        sums = sums * _transform(_table(n_patterns, branch_codes, branch_values), walsh=True)
    return int(counts.sum()) >> n_patterns, sums.mean(axis=-1)


def _committee_sum(allowed: int, n_patterns: int, wrong: Arrays, values: Arrays) -> tuple[int, np.ndarray]:
    """`wrong[l]` marks the patterns on which each cell votes against the label; `allowed` may do so.

    Branches are added one at a time, and a choice is dropped as soon as a pattern has too many against it.
    The last branch must be right wherever the limit has been reached: a sum over supersets.
    """
    right = wrong[-1] ^ (2**n_patterns - 1)
    last_counts = _transform(_table(n_patterns, right, np.ones(len(right), np.int32)), walsh=False)
    last_sums = _transform(_table(n_patterns, right, values[-1]), walsh=False)

    def extend(branch: int, against: np.ndarray, products: np.ndarray) -> tuple[int, np.ndarray]:
        """`against[j]` marks, for each choice so far, the patterns with more than j votes against."""
        if branch == len(wrong) - 1:
            return int(last_counts[against[-1]].sum()), (products * last_sums[:, against[-1]]).sum(axis=1)
        cells = wrong[branch].astype(np.int32)
        count, sums = 0, np.zeros(len(products), products.dtype)
        rows = max(BLOCK // len(cells), 1)
        for start in range(0, against.shape[1], rows):
            old, new = np.divmod(np.flatnonzero(against[-1, start : start + rows, None] & cells == 0), len(cells))
            old += start
            grown = against[:, old]
            grown[1:] |= grown[:-1] & cells[new]
            grown[0] |= cells[new]
            more = extend(branch + 1, grown, products[:, old] * values[branch][:, new])
            count, sums = count + more[0], sums + more[1]
        return count, sums

    return extend(0, np.zeros((allowed, 1), np.int32), np.ones((len(values[0]), 1), values[0].dtype))
