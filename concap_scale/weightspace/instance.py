"""One small machine on one random training set: its exact count and its sampled volumes."""

from dataclasses import dataclass
from math import log

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.weightspace.cells import cover_count, enumerate_cells, sample_volumes
from concap_scale.weightspace.machine import Machine
from concap_scale.weightspace.representations import output_code, sum_over

STEP = 1e-20
ROUND_OFF = 1e-14


@dataclass(frozen=True)
class Instance:
    """Entropies in nats per weight. One is None if no solution exists, or if none was sampled."""

    n_r: float | None  # random labels, from the exact count
    n_d: float | None
    g: float | None
    g_r: float | None  # G at the order r that was asked for
    s_g: float | None  # a teacher's labels
    m_d: float | None


def measure(
    machine: Machine, n_weights: int, n_patterns: int, n_samples: int, r: float, rng: np.random.Generator
) -> Instance:
    """Draw Gaussian patterns for branches of `n_weights` each, then random labels and a teacher's."""
    codes, values, teacher = [], [], []
    for _ in range(machine.hidden):
        patterns = rng.standard_normal((n_patterns, n_weights))
        cells = enumerate_cells(patterns)
        if len(cells) != cover_count(n_patterns, n_weights):
            raise ConcapError(
                f"Found {len(cells)} cells where Cover's formula gives {cover_count(n_patterns, n_weights)}: "
                "these patterns are degenerate to rounding. Use another seed."
            )
        volumes = sample_volumes(patterns, cells, n_samples, rng)
        codes.append(cells)
        teacher.append(int(rng.choice(cells, p=volumes)))
        # v^(1 + i STEP) = v + i STEP v ln v, so one complex sum carries both sum V and sum V ln V.
        log_volumes = np.log(np.where(volumes > 0, volumes, 1))
        values.append(np.stack([volumes * (1 + 1j * STEP * log_volumes), volumes**r]))
    n = machine.hidden * n_weights

    def log_and_entropy(total: complex) -> tuple[float | None, float | None]:
        if total.real < ROUND_OFF:
            return None, None
        return log(total.real) / n, (log(total.real) - float(total.imag / STEP / total.real)) / n

    count, (first, power) = sum_over(machine, n_patterns, int(rng.integers(2**n_patterns)), codes, values)
    g, n_d = log_and_entropy(first) if count else (None, None)
    resolved = count and power.real > ROUND_OFF * np.prod([v[1].real.sum() for v in values])
    label = output_code(machine, teacher, n_patterns)
    log_volume, m_d = log_and_entropy(sum_over(machine, n_patterns, label, codes, [v[:1] for v in values])[1][0])
    return Instance(
        n_r=log(count) / n if count else None,
        n_d=n_d,
        g=g,
        g_r=log(power.real) / n if resolved else None,
        s_g=None if log_volume is None else -log_volume,
        m_d=m_d,
    )
