"""The values of one Arrow column as NumPy arrays or images."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from concap_scale.data.container import reading
from concap_scale.data.formats.images import doubt_lost_depth
from concap_scale.errors import InputError

Kind = Literal["number", "category", "array", "text", "image", "other"]


def kind_of(arrow_type: Any) -> Kind:
    from pyarrow import types

    if getattr(arrow_type, "extension_name", None) == "pandas.period":  # dates, though they are stored as integers
        return "other"
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if types.is_dictionary(arrow_type):
        return "number" if kind_of(arrow_type.value_type) == "number" else "category"
    if hasattr(arrow_type, "value_field"):
        return "array" if kind_of(arrow_type.value_type) in ("number", "array") else "other"
    if types.is_struct(arrow_type):
        return "image" if {field.name for field in arrow_type} == {"bytes", "path"} else "other"
    if types.is_string(arrow_type) or types.is_large_string(arrow_type) or types.is_string_view(arrow_type):
        return "text"
    numeric = (types.is_boolean, types.is_integer, types.is_floating, types.is_decimal)
    return "number" if any(test(arrow_type) for test in numeric) else "other"


def _category_name(value: Any) -> Any:
    """The bins that `pandas.cut` makes arrive as their two ends."""
    return " to ".join(map(str, value.values())) if isinstance(value, dict) else value


class ColumnReader:
    """Converts one column, a batch at a time. `rows` are always the batch's row numbers in the table.

    `categories` has the code of each category met so far, in the column's own order. If some are `known` from another
    table, they keep their codes and no other may occur.
    """

    def __init__(self, table: str, field: Any, known: Sequence[Any] = ()) -> None:
        self.name: str = field.name
        self.type, self.kind = field.type, kind_of(field.type)
        self.categories: dict[Any, int] = {name: code for code, name in enumerate(known)}
        self._n_known = len(known) or math.inf
        self._table = table
        self._doubted = False

    def values(self, batch: Any, rows: np.ndarray) -> np.ndarray:
        """Numbers as (n,), lists of numbers as (n, ...), categories as their codes, and texts as objects."""
        import pyarrow as pa
        import pyarrow.compute

        array = self._complete(batch, rows)
        if self.kind == "category":
            names = map(_category_name, array.dictionary.to_pylist())
            codes = [self.categories.setdefault(name, len(self.categories)) for name in names]
            values = np.array(codes)[array.indices.to_numpy()]
            if values.max() >= self._n_known:
                raise InputError(
                    f"In {self._table}, column {self.name!r} has the category {list(self.categories)[values.max()]!r}, "
                    "which the training data lacks. Give the column the same categories in both."
                )
            return values
        if isinstance(array.type, pa.FixedShapeTensorType):
            return array.to_numpy_ndarray()
        array, shape = getattr(array, "storage", array), list[int]()
        while hasattr(array.type, "value_field"):
            lengths = pa.compute.list_value_length(array).to_numpy()
            if (uneven := lengths != lengths[0]).any():
                raise InputError(
                    f"In {self._table}, column {self.name!r} has a list of {lengths[0]:,} values in row {rows[0]:,} "
                    f"and of {lengths[uneven.argmax()]:,} in row {rows[uneven.argmax() // math.prod(shape)]:,}. "
                    "Pad them to one length."
                )
            array, shape = array.flatten(), [*shape, int(lengths[0])]
            self._require_values(array, rows, math.prod(shape))
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_decimal(array.type):
            array = array.cast(pa.float64())
        return array.to_numpy(zero_copy_only=False).reshape(len(rows), *shape)

    def images(self, batch: Any, rows: np.ndarray, *, to_rgb: bool) -> Iterator[Any]:
        from PIL import Image

        for row, cell in zip(rows, self._complete(batch, rows).to_pylist(), strict=True):
            name = f"the image in row {row:,} of {self._table}"
            with reading(name), Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]) as image:
                self._doubted = self._doubted or doubt_lost_depth(image, f"T{name[1:]}", to_rgb=to_rgb)
                loaded = image.copy()
            yield loaded

    def _complete(self, batch: Any, rows: np.ndarray) -> Any:
        array = batch.column(self.name)
        if hasattr(array, "chunks"):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        self._require_values(array, rows, 1)
        return array

    def _require_values(self, array: Any, rows: np.ndarray, per_row: int) -> None:
        if array.null_count:
            row = rows[array.is_null().to_numpy(zero_copy_only=False).argmax() // per_row]
            raise InputError(
                f"In {self._table}, column {self.name!r} has no value in row {row:,} (counting from 0). Fill it in, "
                f"remove the row, or add --drop-column {self.name}."
            )
