"""Finds finite values that still spoil a measurement: fill values, and columns that float32 cannot resolve."""

import math
from collections.abc import Sequence

import numpy as np

from concap_scale.remarks import refuse

# Rounding to float32 may move a column's values by this share of their standard deviation.
_MAX_ROUNDING_SHARE = 2e-4
# A column that varies by less than this share of its size is a constant with float64's own rounding in it.
_CONSTANT_SHARE = 1e-12
# The largest of n values from a tail as heavy as Cauchy's is this many times the next once in a million columns.
_ABSURD_RATIO = 1e6
_USUAL_FILL_VALUES = np.array(
    [999, 999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 32767, 32768, 65535, 99999, 999999, 9999999], np.float32
)
_ALWAYS_A_CODE = 1e15  # such as 1e20, or netCDF's 9.97e36
_FILL_RATIO = 10


class ValueChecks:
    """Statistics of each column, gathered a block of rows at a time. No result depends on the blocks' size."""

    def __init__(
        self, sample_shape: tuple[int, ...], dtype: np.dtype, columns: Sequence[str] | None, name: str
    ) -> None:
        self._shape, self._columns, self._name = sample_shape, columns, name
        self._may_hold_codes, self._is_rounded = dtype.itemsize > 1, not np.can_cast(dtype, np.float32)
        width = math.prod(sample_shape) if self._may_hold_codes else 0
        self._extreme = np.zeros(width, np.float32)  # the value of greatest magnitude, with its sign
        self._extreme_row = np.zeros(width, np.int64)
        self._largest = np.full(width, -1, np.float32)
        self._second = np.full(width, -1, np.float32)  # the greatest magnitude below the largest, or -1
        # Values that may be codes are kept apart from the others, or two different codes would hide each other.
        self._code = np.zeros(width, np.float32)  # the one of greatest magnitude
        self._code_row = np.zeros(width, np.int64)
        self._has_negatives = np.zeros(width, bool)
        self._n_rows = 0
        self._origin = np.zeros(0)
        self._sums = np.zeros((3, width if self._is_rounded else 0))  # of x - origin, its square, and rounding squared

    def add(self, stored: np.ndarray, rounded: np.ndarray, rows: np.ndarray) -> None:
        """Take in a block as it is stored and in float32. `rows` are its row numbers in the source."""
        stored, rounded = stored.reshape(len(rows), -1), rounded.reshape(len(rows), -1)
        if self._may_hold_codes:
            self._add_extremes(rounded, rows)
        if self._is_rounded:
            if not self._n_rows:
                self._origin = stored[0].astype(np.float64)
            centred = stored - self._origin
            self._sums[0] += centred.sum(axis=0)
            self._sums[1] += np.square(centred, out=centred).sum(axis=0)
            self._sums[2] += np.square(np.subtract(stored, rounded, out=centred), out=centred).sum(axis=0)
        self._n_rows += len(rows)

    def report(self) -> None:
        """Refuse the first column with a fill value, and the first that float32 cannot resolve."""
        if self._may_hold_codes:
            self._report_extreme()
        if self._is_rounded:
            self._report_rounding()

    def place(self, column: int) -> str:
        """Say in words where in a row the value with this flat index is."""
        if self._columns:
            return f"column {self._columns[column]!r}"
        if len(self._shape) < 2:
            return f"column {column}"
        return f"position {tuple(map(int, np.unravel_index(column, self._shape)))}"

    def _add_extremes(self, values: np.ndarray, rows: np.ndarray) -> None:
        sizes, is_negative = np.abs(values), values < 0
        if sizes.max() >= _USUAL_FILL_VALUES[0]:
            is_code = np.isin(sizes, _USUAL_FILL_VALUES) | (sizes >= _ALWAYS_A_CODE)
            codes = np.where(is_code, sizes, 0)
            risen = np.flatnonzero(codes.max(axis=0) > np.abs(self._code))
            at = codes[:, risen].argmax(axis=0)
            self._code[risen], self._code_row[risen] = values[at, risen], rows[at]
            sizes[is_code], is_negative[is_code] = -1, False
        self._has_negatives |= is_negative.any(axis=0)
        largest = np.maximum(sizes.max(axis=0), self._largest)
        risen = np.flatnonzero(largest > self._largest)
        at = sizes[:, risen].argmax(axis=0)
        self._extreme[risen], self._extreme_row[risen] = values[at, risen], rows[at]
        self._second[risen] = self._largest[risen]
        sizes[sizes == largest] = -1
        self._largest, self._second = largest, np.maximum(self._second, sizes.max(axis=0))

    def _report_extreme(self) -> None:
        # A sparse column says little about its own scale, so it is also held against a typical column.
        positive = self._second[self._second > 0]
        typical = np.quantile(positive, 0.5, method="lower") if positive.size else math.inf
        is_absurd = self._largest >= _ABSURD_RATIO * np.maximum(self._second, typical, dtype=np.float64)
        is_absurd &= (self._second >= 0) & (self._largest >= _USUAL_FILL_VALUES[0])
        has_code = np.abs(self._code) >= _FILL_RATIO * np.maximum(self._largest, typical, dtype=np.float64)
        has_code |= (self._code < 0) & ~self._has_negatives
        has_code &= self._largest >= 0
        far = is_absurd | has_code
        if far.any():
            c = int(far.argmax())
            value, row, others = self._extreme[c], self._extreme_row[c], self._second[c]
            if has_code[c]:
                value, row, others = self._code[c], self._code_row[c], self._largest[c]
            refuse(
                "fill_value",
                f"The {self._name} has {value:g} in row {row} (counting from 0), {self.place(c)}, where the ordinary "
                f"values are at most {others:g} in size{_count_others(far)}. If it is a fill value that marks missing "
                "data, remove such rows or fill the values in.",
            )

    def _report_rounding(self) -> None:
        mean, square, rounding = self._sums / self._n_rows
        spread, error = np.sqrt(np.maximum(square - mean**2, 0)), np.sqrt(rounding)
        lost = (error > _MAX_ROUNDING_SHARE * spread) & (spread > _CONSTANT_SHARE * np.abs(self._origin))
        if len(self._shape) > 1:  # Pixels share one scale, so a nearly constant one is only background.
            lost &= error > _MAX_ROUNDING_SHARE * np.quantile(spread, 0.99)
        if lost.any():
            c = int(lost.argmax())
            refuse(
                "float32_resolution",
                f"Points are measured in float32, which cannot resolve {self.place(c)} of the {self._name}: its "
                f"values lie near {self._origin[c] + mean[c]:g} with a spread of {spread[c]:.2g}, and rounding moves "
                f"them by {error[c]:.2g}{_count_others(lost)}. Subtract the offset in the data itself, and in the "
                "model to match.",
            )


def _count_others(flagged: np.ndarray) -> str:
    n_others = int(flagged.sum()) - 1
    return f" (and likewise in {n_others:,} more)" if n_others else ""
