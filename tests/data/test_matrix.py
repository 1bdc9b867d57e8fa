import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from concap_scale.data import blocks
from concap_scale.data.matrices import scan_matrix
from concap_scale.data.sources import open_array
from concap_scale.errors import InputError


def scan(matrix, block=3000, on_rows=None):
    with pytest.MonkeyPatch.context() as patch, open_array(matrix) as dataset:
        patch.setattr(blocks, "BLOCK_VALUES", block)
        return scan_matrix(dataset, on_rows)


def gram(size, rank, seed=0):
    x = np.random.default_rng(seed).standard_normal((size, rank))
    return x @ x.T / rank


@given(size=st.integers(1, 150), rank=st.integers(1, 20), scale=st.sampled_from([1e-30, 1, 1e30]))
def test_a_gram_matrix_passes_with_float32_rounding(size, rank, scale):
    noise = 1 + np.random.default_rng(0).uniform(-2e-7, 2e-7, (size, size))
    matrix, counts = (gram(size, rank) * noise * scale).astype(np.float32), []
    found = scan(matrix, on_rows=counts.append)
    assert found.size == sum(counts) == size
    assert found.trace == pytest.approx(matrix.trace(dtype=float), rel=1e-12, abs=0)
    assert found.fingerprint == scan(matrix.astype(">f8", order="F"), block=1).fingerprint
    assert found.fingerprint != scan(2 * matrix).fingerprint


def test_coarsely_stored_matrices_pass():
    matrix = gram(200, 5)
    matrix[7] = matrix[:, 7] = 0
    for stored in (matrix.astype(np.float16), matrix.round(4), torch.from_numpy(matrix).bfloat16()):
        assert scan(stored).trace == pytest.approx(matrix.trace(), rel=1e-2)
    assert scan(np.eye(3, dtype=bool)).trace == 3


@given(i=st.integers(0, 149), step=st.integers(1, 149))
def test_one_asymmetric_entry_is_named(i, step):
    matrix, j = gram(150, 30).astype(np.float32), (i + step) % 150
    matrix[i, j] += 1e-4
    with pytest.raises(InputError, match="not symmetric") as refusal:
        scan(matrix)
    assert f"[{i}, {j}]" in str(refusal.value) and f"[{j}, {i}]" in str(refusal.value)


def test_asymmetry_between_two_unequal_groups_is_found():
    matrix = np.eye(400)
    matrix[:40, 40:] = 1e-4
    with pytest.raises(InputError, match="not symmetric"):
        scan(matrix)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((2, 3)), "square"),
        (np.ones(4), "square"),
        ([[1, 0], [np.nan, 1]], r"\[1, 0\] .* NaN"),
        ([[0, 1], [1, 0]], "trace of 0"),
        ([[2, 0], [0, -1]], r"diagonal entry \[1, 1\]"),
        ([[1, 2], [2, 1]], r"entry \[\d, \d\] is 2"),
        ([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]], "eigenvalue -0.8"),
        (1.002 * np.eye(1100) - 0.002, "1,000 rows .* eigenvalue -0.998"),
    ],
)
def test_refusals(matrix, message):
    with pytest.raises(InputError, match=message):
        scan(matrix, block=100_000)
