"""Doubts about finite values, and their absence on ordinary data."""

import numpy as np
import pytest

from concap_scale.data import blocks
from concap_scale.data.contents import Selection
from concap_scale.data.points import open_points
from concap_scale.errors import InputError
from concap_scale.remarks import collecting_remarks

pytestmark = pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def scan(data, targets=None, **options):
    with open_points(data, targets, **options) as points:
        return points.scan()


@pytest.mark.parametrize("block", [12, 700, 1 << 21])
@pytest.mark.parametrize("fill", [9.96921e36, -1e10, -9999, -999])
def test_a_fill_value_is_named_by_row_and_column(monkeypatch, block, fill):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", block)
    selection, x = Selection(samples=90), normal(200, 12)
    x[:, 0] = 2000 + 10 * x[:, 0]
    rows = selection.indices(200)[[40, 41, 80]]
    x[rows, 5] = fill
    with pytest.raises(InputError, match=f"row {rows[0]} .*column 5,.*fill value") as seen:
        scan(x, selection=selection)
    assert seen.value.codes == ("fill_value",)


def test_a_row_of_fill_values_in_images():
    x = normal(30, 2, 4, 4).astype(np.float32)
    x[7, 1] = 1e20
    with pytest.raises(InputError, match=r"1e\+20 in row 7 .*position \(1, \d, \d\).*15 more"):
        scan(x)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_column_that_float32_collapses_is_named(tmp_path, dtype):
    x = 30 * normal(100, 3)
    x[:, 1] += 1.7e9
    np.savetxt(tmp_path / "x.csv", x.astype(dtype), delimiter=",", header="a,time,b", comments="")
    with pytest.raises(InputError, match=r"float32.*column 'time'"):
        scan(tmp_path / "x.csv")


ORDINARY = {
    "Cauchy": lambda rng: rng.standard_cauchy((500, 200)),
    "lognormal": lambda rng: rng.lognormal(5, 3, (500, 200)),
    "sparse counts": lambda rng: rng.zipf(2, (500, 200)) * (rng.random((500, 200)) < 0.004),
    "mixed units": lambda rng: rng.standard_normal((500, 13)) * 10.0 ** np.arange(-12, 14, 2),
    "a year of timestamps": lambda rng: np.c_[1.7e9 + 3e7 * rng.random(500), rng.random(500)],
    "constants": lambda rng: np.c_[np.full(500, 1e12 + 0.1), rng.dirichlet(np.ones(9), 500).sum(1), rng.random(500)],
    "saturated probabilities": lambda rng: np.exp(-40.0 * rng.integers(0, 2, (500, 10))),
    "16-bit images": lambda rng: (rng.integers(0, 65536, (50, 8, 8)) * (rng.random((50, 8, 8)) < 0.05)).astype("u2"),
    "blurred images": lambda rng: rng.random((50, 1, 8, 1)) * np.exp(-3.0 * np.arange(12)) - 1,
    "one row": lambda rng: np.array([[1e9, 0.1, 9999]]),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_raises_no_doubt(name):
    with collecting_remarks() as remarks:
        for seed in range(5):
            scan(ORDINARY[name](np.random.default_rng(seed)))
    assert not remarks.doubts


def test_targets_that_look_like_a_regressions():
    with pytest.raises(InputError, match="regression"):
        scan(normal(40, 2), normal(40))
    scan(normal(40, 2), np.arange(40) % 20)


@pytest.mark.parametrize("fills", [(-9999, -999), (1e20, 9.96921e36), (999, -1e10)])
def test_two_fill_values_do_not_hide_each_other(fills):
    x = normal(200, 4)
    x[[5, 50], 2] = fills
    with pytest.raises(InputError, match=r"column 2,.*fill value"):
        scan(x)


def test_a_negative_code_stands_out_among_large_positive_values():
    x = 500 + 100 * normal(200, 3)
    x[9, 1] = 999
    scan(x)
    x[9, 1] = -999
    with pytest.raises(InputError, match="-999 in row 9"):
        scan(x)
