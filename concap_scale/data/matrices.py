"""Checks and fingerprints a user's label matrix or similarity matrix, without holding it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash

from concap_scale.data.blocks import Dataset, read_blocks, take_rows
from concap_scale.errors import InputError

MAX_CLASSES = 65_536
_TABLE_SPAN = 1 << 20  # ids closer together than this are renumbered through a table
_N_PROBES = 8
_N_SUSPECTS = 32
_SUBMATRIX_ROWS = 1000
_FLOAT32_SLACK = 64 * 2.0**-23  # the difference that float32 arithmetic can leave between a_ij and a_ji
_PRINTING_SLACK = 1e-4  # a matrix printed to four or five digits is still taken as semi-definite
_NOT_PSD = "The matrix is not positive semi-definite: {}. Give similarities or a kernel, not distances."


@dataclass(frozen=True)
class LabelScan:
    ids: list[int]  # ascending
    fingerprint: str


def _narrow_labels(block: np.ndarray, first_row: int) -> tuple[np.ndarray, int, int]:
    """Return the block in the smallest integer type that holds it, with its least and greatest id."""
    if block.dtype.kind == "f":
        whole = np.isfinite(block) & (block == np.round(block)) & (np.abs(block) <= np.float64(2**53))
        if not whole.all():
            row, column = divmod(int(whole.argmin()), block.shape[1])
            value = "NaN" if np.isnan(block[row, column]) else block[row, column]
            raise InputError(
                f"Label [{first_row + row}, {column}] is {value}, but labels are integer class ids. "
                "For a matrix of similarities use --matrix."
            )
    low, high = int(block.min()), int(block.max())
    candidates = ("u1", "i1", "<u2", "<i2", "<i4", "<i8", "<u8")
    dtype = next(kind for kind in candidates if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return block.astype(dtype, copy=False), low, high


def scan_labels(
    dataset: Dataset, on_rows: Callable[[int], None] | None = None, *, first_block_only: bool = False
) -> LabelScan:
    """Find the ids in use and fingerprint the values, in one pass."""
    if len(dataset.shape) != 2 or 0 in dataset.shape:
        raise InputError(
            f"The labels have shape {dataset.shape}. Expected N x M: a row per concept, a column per point."
        )
    ids: set[int] = set()
    digest = xxhash.xxh3_128("{}x{}".format(*dataset.shape).encode())
    for start, stored in read_blocks(dataset):
        block, low, high = _narrow_labels(stored, start)
        digest.update(block.dtype.str.encode())
        digest.update(block.data)
        for sample in (block[0], block):  # usually the first row has them all, and the block needs no sorting
            if high - low >= len(ids) or not ids.issuperset(range(low, high + 1)):
                ids.update(np.unique(sample).tolist())
        if len(ids) > MAX_CLASSES:
            raise InputError(
                f"The labels use more than {MAX_CLASSES:,} different ids, which is the limit. "
                "Only equality within a column matters, so number each column's classes from 0."
            )
        if first_block_only:
            break
        if on_rows is not None:
            on_rows(len(block))
    return LabelScan(sorted(ids), digest.hexdigest())


def renumber(block: np.ndarray, ids: list[int], out: np.ndarray) -> None:
    """Write into `out` the position in `ids` of each label."""
    if ids[0] == 0 and ids[-1] == len(ids) - 1:
        out[:] = block
    elif ids[-1] - ids[0] < _TABLE_SPAN and ids[-1] < 1 << 63:
        table = np.zeros(ids[-1] - ids[0] + 1, out.dtype)
        table[np.array(ids) - ids[0]] = np.arange(len(ids))
        out[:] = table[block.astype(np.int64) - ids[0]]
    else:
        out[:] = np.searchsorted(np.array(ids, block.dtype), block)


@dataclass(frozen=True)
class MatrixScan:
    size: int
    trace: float
    fingerprint: str


def scan_matrix(dataset: Dataset, on_rows: Callable[[int], None] | None = None) -> MatrixScan:
    """Fingerprint a matrix, and refuse it if it is not symmetric or clearly not positive semi-definite.

    `on_rows` is called after each block with the number of rows in it.
    """
    if len(dataset.shape) != 2 or dataset.shape[0] != dataset.shape[1]:
        raise InputError(f"The matrix has shape {dataset.shape}. Expected a square one, N x N.")
    size = dataset.shape[0]
    slack = 2 * 2.0**-10 if dataset.dtype == np.float16 else _FLOAT32_SLACK
    rng = np.random.default_rng(0)
    probes = rng.standard_normal((size, _N_PROBES))
    chosen = np.sort(rng.choice(size, min(size, _SUBMATRIX_ROWS), replace=False))
    submatrix = np.empty((len(chosen), len(chosen)))
    skew = np.zeros_like(probes)  # (A - A^T) probes
    diagonal = np.zeros(size)
    too_large = None
    digest = xxhash.xxh3_128(f"{size}x{size}".encode())

    for start, stored in read_blocks(dataset):
        block = np.add(stored, 0.0, dtype="<f8")  # a copy, in which -0.0 is 0.0
        stop = start + len(block)
        if not np.isfinite(block).all():
            i, j = divmod(int(np.isfinite(block).argmin()), size)
            found = "NaN" if np.isnan(block[i, j]) else "infinite"
            raise InputError(f"Entry [{start + i}, {j}] of the matrix is {found}. Every entry must be finite.")
        digest.update(block.data)
        diagonal[start:stop] = block.diagonal(start)
        skew[start:stop] += block @ probes
        skew -= block.T @ probes[start:stop]
        inside = (start <= chosen) & (chosen < stop)
        submatrix[inside] = block[np.ix_(chosen[inside] - start, chosen)]
        too_large = too_large or _find_excess_entry(block, start, diagonal[:stop], slack)
        if on_rows is not None:
            on_rows(len(block))

    if diagonal.min() < -slack * diagonal.max(initial=0):
        i = int(diagonal.argmin())
        raise InputError(_NOT_PSD.format(f"its diagonal entry [{i}, {i}] is {diagonal[i]:.6g}"))
    trace = float(diagonal.sum())
    if not 0 < trace < np.inf:
        raise InputError(
            f"The matrix has a trace of {trace:g}, so it cannot be normalised. "
            "Give similarities or a kernel, with a positive diagonal, not distances."
        )
    _require_symmetric(dataset, skew, diagonal, slack)
    if too_large:
        raise InputError(_NOT_PSD.format(too_large))
    _require_no_negative_eigenvalue(submatrix, slack, size)
    return MatrixScan(size, trace, digest.hexdigest())


def _take_roots(diagonal: np.ndarray) -> np.ndarray:
    """Return sqrt(a_ii), with a floor so that rounding noise in a row of zeros is not taken for a value."""
    return np.sqrt(np.maximum(diagonal, max(1e-6 * diagonal.max(), np.finfo(float).tiny)))


def _find_excess_entry(block: np.ndarray, start: int, diagonal: np.ndarray, slack: float) -> str | None:
    """Describe an entry with |a_ij| > sqrt(a_ii a_jj), among the columns whose diagonal has been seen."""
    roots = _take_roots(diagonal)
    ratios = np.abs(block[:, : len(roots)])
    with np.errstate(over="ignore"):
        ratios /= roots
        ratios /= roots[start:, None]
    i, j = divmod(int(ratios.argmax()), len(roots))
    if ratios[i, j] <= 1 + max(10 * _PRINTING_SLACK, 4 * slack):
        return None
    return (
        f"entry [{start + i}, {j}] is {block[i, j]:.6g}, larger in size than its diagonal entries "
        f"{diagonal[start + i]:.6g} and {diagonal[j]:.6g} allow"
    )


def _require_symmetric(dataset: Dataset, skew: np.ndarray, diagonal: np.ndarray, slack: float) -> None:
    """Refuse an asymmetric matrix. The probes only suggest rows to read: a refusal names two entries that differ."""
    roots = _take_roots(diagonal)
    # Row i of `skew` has the mean square sum_j (a_ij - a_ji)^2.
    scores = np.sqrt(np.mean((skew / roots[:, None] / roots.max()) ** 2, axis=1))
    if scores.max() < 1e-3 * slack:
        return
    suspects = np.sort(np.argsort(scores)[-_N_SUSPECTS:])
    rows = take_rows(dataset, suspects).astype(float)

    def compare(others: np.ndarray, mirrored: np.ndarray) -> None:
        excess = np.abs(rows[:, others] - mirrored.T) / roots[suspects, None] / roots[others]
        a, b = divmod(int(excess.argmax()), len(others))
        if excess[a, b] > slack:
            i, j = suspects[a], others[b]
            raise InputError(
                f"The matrix is not symmetric: entry [{i}, {j}] is {rows[a, j]:.9g} but [{j}, {i}] is "
                f"{mirrored[b, a]:.9g}. If that is only noise, give (A + A.T) / 2."
            )

    compare(suspects, rows[:, suspects])  # one wrong entry makes both its row and its column suspects
    if scores.max() > slack / 16 * np.linalg.norm(roots / roots.max()):  # more than rounding can add up to
        for start, block in read_blocks(dataset):
            compare(np.arange(start, start + len(block)), block[:, suspects])


def _require_no_negative_eigenvalue(submatrix: np.ndarray, slack: float, size: int) -> None:
    """Refuse a clearly negative eigenvalue of a principal submatrix. By interlacing, the matrix has one as low."""
    eigenvalues = np.linalg.eigvalsh(submatrix)
    if not (submatrix.view(np.uint64) << np.uint64(19)).any():  # 7 fraction bits: it may have been bfloat16
        slack = max(slack, 2.0**-8)
    # Relative errors of e in the entries move no eigenvalue by more than e times the Frobenius norm.
    if eigenvalues[0] < -max(_PRINTING_SLACK, slack) * np.hypot.reduce(eigenvalues):
        where = "it has" if len(submatrix) == size else f"a sample of {len(submatrix):,} rows and columns has"
        raise InputError(
            _NOT_PSD.format(f"{where} the eigenvalue {eigenvalues[0]:.4g}, beside a largest of {eigenvalues[-1]:.4g}")
        )
