from functools import reduce
from itertools import product
from math import comb

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import linprog

from concap_scale.weightspace import Flag, Machine, experiment
from concap_scale.weightspace.finite_size import (
    FiniteSizeMean,
    cover_count,
    enumerate_cells,
    extrapolate_in_size,
    output_code,
    sample_volumes,
    sum_over,
)


def signs(codes, n_patterns):
    return 1 - 2 * ((np.asarray(codes)[..., None] >> np.arange(n_patterns)) & 1)


@pytest.mark.parametrize(("n_patterns", "n_weights"), [(1, 2), (3, 4), (4, 4), (6, 2), (15, 5), (18, 6), (12, 8)])
def test_cells_number_as_cover_says(n_patterns, n_weights):
    cells = enumerate_cells(np.random.default_rng(0).standard_normal((n_patterns, n_weights)))
    expected = 2 * sum(comb(n_patterns - 1, i) for i in range(n_weights))
    assert len(cells) == cover_count(n_patterns, n_weights) == expected


@pytest.mark.parametrize(("n_patterns", "n_weights"), [(6, 2), (9, 3), (7, 5)])
def test_cells_are_the_feasible_linear_programs(n_patterns, n_weights):
    patterns = np.random.default_rng(1).standard_normal((n_patterns, n_weights))

    def feasible(code):
        margins = -signs(code, n_patterns)[:, None] * patterns
        return linprog(np.zeros(n_weights), margins, -np.ones(n_patterns), bounds=(None, None)).status == 0

    assert enumerate_cells(patterns).tolist() == list(filter(feasible, range(2**n_patterns)))


def test_volumes_in_the_plane_are_angles():
    angles = np.array([0.1, 0.5, 1.7, 2.0])
    patterns = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    volumes = sample_volumes(patterns, enumerate_cells(patterns), 50_000, np.random.default_rng(2))
    exact = np.repeat(np.diff(angles, append=angles[0] + np.pi), 2) / (2 * np.pi)
    assert np.sort(volumes) == approx(np.sort(exact), abs=3e-3)


@pytest.mark.parametrize(
    ("kind", "hidden", "n_patterns", "n_weights"),
    [
        ("parity", 2, 6, 3),
        ("parity", 3, 9, 3),
        ("parity", 4, 5, 2),
        ("committee", 3, 9, 3),
        ("committee", 5, 5, 2),
        ("committee", 7, 2, 2),
    ],
)
def test_sums_against_every_representation(kind, hidden, n_patterns, n_weights):
    machine, rng = Machine(kind, hidden), np.random.default_rng(3)
    codes = [enumerate_cells(rng.standard_normal((n_patterns, n_weights))) for _ in range(hidden)]
    values = [rng.random((1, len(c))) for c in codes]
    tables = [signs(c, n_patterns).astype(np.int8) for c in np.ix_(*codes)]
    outputs = reduce(np.multiply if machine.is_parity else np.add, tables)
    labels = (outputs < 0) @ (1 << np.arange(n_patterns))
    volumes = reduce(np.multiply, np.ix_(*(v[0] for v in values)))
    assert output_code(machine, [c[1] for c in codes], n_patterns) == labels[(1,) * hidden]
    for label in rng.integers(2**n_patterns, size=6):
        count, (total,) = sum_over(machine, n_patterns, int(label), codes, values)
        assert count == (labels == label).sum()
        assert total == approx(volumes[labels == label].sum(), abs=1e-9)


@pytest.mark.parametrize(("kind", "hidden"), [("committee", 3), ("parity", 3), ("parity", 21)])
def test_counts_over_all_labels_add_up_exactly(kind, hidden):
    """With 21 branches the count is past 2^64."""
    rng = np.random.default_rng(4)
    codes = [enumerate_cells(rng.standard_normal((5, 3))) for _ in range(hidden)]
    values = [np.ones((1, 22))] * hidden
    assert sum(sum_over(Machine(kind, hidden), 5, label, codes, values)[0] for label in range(32)) == 22**hidden


@pytest.mark.parametrize(("kind", "tolerance"), [("parity", 0.05), ("committee", 0.1)])
def test_extrapolation_meets_the_theory(kind, tolerance):
    rows = experiment(Machine(kind, 3), 1, [2, 3, 4, 5], instances=40, samples=20_000)
    lines = {row.quantity: row for row in rows if row.size is None}
    for name in ("n_d", "s_g", "m_d"):
        assert lines[name].mean == approx(lines[name].theory, abs=tolerance)
        assert 0 < lines[name].error < tolerance
    if kind == "parity":
        counts = [row for row in rows if row.quantity == "n_r"]
        assert [row.cover for row in counts] == approx([0.549, 0.742, 0.842, 0.904], abs=1e-3)
        assert all(row.mean == approx(row.cover, abs=3 * row.error) for row in counts)


def test_an_instance_depends_on_its_seed_and_size_alone():
    def n_d(sizes, seed):
        rows = experiment(Machine("parity", 3), 1, sizes, instances=3, samples=1000, seed=seed)
        return next(row for row in rows if (row.quantity, row.size) == ("n_d", 3))

    assert n_d([3], 5) == n_d([2, 3], 5) != n_d([3], 6)


def test_empty_instances_are_reported():
    rows = {row.quantity: row for row in experiment(Machine("parity", 3), 2, [2], instances=20, samples=1000)}
    assert 0 < rows["n_r"].empty <= rows["n_d"].empty < 1
    assert Flag.EMPTY_INSTANCES in rows["n_r"].flags
    assert (rows["s_g"].empty, rows["s_g"].flags) == (0, ())  # the teacher is always a solution


@pytest.mark.parametrize(("sizes", "slope"), list(product([(2, 4), (2, 3, 7)], [0, -0.5])))
def test_extrapolation_recovers_a_line(sizes, slope):
    (line,) = extrapolate_in_size([FiniteSizeMean("n_d", n, 0.7 + slope / n, 0.01, 0, None, None, ()) for n in sizes])
    covariance = np.polyfit(1 / np.array(sizes), np.zeros(len(sizes)), 1, cov="unscaled")[1]
    assert (line.mean, line.error) == approx((0.7, 0.01 * np.sqrt(covariance[1, 1])))
