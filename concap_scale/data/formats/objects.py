"""Choosing the reader for an object in memory."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from concap_scale.data.arrays import SlicedArray, is_a, is_array, is_pair, to_numpy
from concap_scale.data.columns import is_row_names, split_columns, text_columns
from concap_scale.data.container import Contents, ReadOptions, account, listing, reading
from concap_scale.data.dataset import Dataset
from concap_scale.data.formats import arrow_sources, loaders
from concap_scale.data.formats.array_trees import as_it_is_now, is_chunked, open_chunked
from concap_scale.data.formats.arrow_tables import open_arrow_table
from concap_scale.data.formats.texts import holds_texts, open_texts
from concap_scale.data.named import TARGET_KEYS, open_named
from concap_scale.data.targets import from_categories
from concap_scale.data.tokens import TOKEN_KEYS, spooled_tokens
from concap_scale.errors import InputError
from concap_scale.remarks import refuse


def open_object(source: Any, options: ReadOptions) -> Contents:
    if is_a(source, "datasets", "Dataset"):
        if source.format["type"] == "custom":  # Its transform runs only when a sample is read.
            return loaders.open_loader(source, options)
        return open_arrow_table(arrow_sources.from_dataset(source), None, options)
    if is_a(source, "pyarrow", "Array") or is_a(source, "pyarrow", "ChunkedArray"):
        source = sys.modules["pyarrow"].table({"column": source})
    if is_a(source, "polars", "Series") and source.dtype.is_nested():
        source = source.to_frame()
    is_series = hasattr(source, "dtype") and not hasattr(source, "columns")
    if is_a(source, "pandas", "DataFrame") or (hasattr(type(source), "__arrow_c_stream__") and not is_series):
        return _open_table(source, options)
    if is_a(source, "zarr", "Group"):
        source = as_it_is_now(source)
        account(sorted(source.group_keys()), (), "subgroup", "the zarr group")
        source = dict(sorted(source.arrays()))
    if isinstance(source, Mapping):
        return _open_mapping(source, options)
    encoder = options.encoder_of("text")
    if encoder and holds_texts(source):
        return open_texts(lambda: [source], len(source), encoder, options, "the texts")
    if _is_data_with_targets(source, options):
        return _with_targets(open_object(source[0], options), _array(source[1], "the targets"))
    if encoder and isinstance(source, list | tuple) and source and holds_texts(source[0]):
        return loaders.open_loader(source, options)
    if is_chunked(source):
        return Contents(open_chunked(source, "the array", options))
    if is_array(source):
        return Contents(_array(source, "the array") if options.classes else SlicedArray(source))
    if hasattr(source, "read") and hasattr(source, "shape"):
        return Contents(source)
    if isinstance(source, list | tuple | range) and not loaders.holds_samples(source):
        if options.points and isinstance(source, tuple) and len(source) == 2 and is_array(source[0]):
            refuse(
                "pair_as_rows",
                "The data is a tuple of two arrays that are not (points, targets), and would be read as two points. "
                "Give one array with a row for each point, and any classes as `targets`.",
            )
        return Contents(_array(source, "the list"), may_be_batches=True)
    if options.classes and holds_texts(source):
        return Contents(_array(list(source), "the list"))
    if loaders.is_loader(source):
        return loaders.open_loader(source, options)
    raise InputError(
        f"Found a {type(source).__name__} where data was expected. Give an array, a path, a table, a mapping of "
        "arrays, a torch Dataset or DataLoader, or an iterable of samples."
    )


def _is_data_with_targets(value: object, options: ReadOptions) -> bool:
    """Whether `value` is (points, targets), as opposed to two rows or two samples."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    x, y = value
    if options.encoder_of("text") and holds_texts(x):
        return all(isinstance(text, str) for text in x) and (isinstance(value, tuple) or len(x) != 2)
    if isinstance(value, tuple) and isinstance(x, Mapping):
        return is_array(y) or isinstance(y, list)
    has_list = isinstance(value, tuple) and is_array(x) and len(x.shape) > 1 and isinstance(y, list)
    return has_list or is_pair(value)


def _with_targets(contents: Contents, targets: Dataset) -> Contents:
    n_rows = contents.n_source_rows or contents.data.shape[0]
    if targets.shape[0] != n_rows:
        raise InputError(f"There are {targets.shape[0]:,} targets for {n_rows:,} rows of data. Give one per row.")
    return replace(contents, targets=targets)


def _array(value: Any, name: str) -> Dataset:
    categorical = getattr(value, "cat", value)
    if hasattr(categorical, "categories"):
        return from_categories(np.asarray(categorical.codes), list(categorical.categories), ordered=categorical.ordered)
    if is_a(getattr(value, "dtype", None), "polars", "Enum"):
        codes = value.to_physical().cast(int).fill_null(-1).to_numpy()
        return from_categories(codes, list(value.dtype.categories), ordered=True)
    if is_array(value):
        return SlicedArray(value, name)
    try:
        return SlicedArray(np.array([to_numpy(row) for row in value]))
    except ValueError as error:
        raise InputError(
            f"The rows of {name} differ in length. Pad or cut them to one shape, or join them if they are batches."
        ) from error


def _open_table(frame: Any, options: ReadOptions) -> Contents:
    """A frame of plain numbers is an array already, however wide, and needs no pyarrow."""
    is_pandas = is_a(frame, "pandas", "DataFrame")
    if is_pandas:
        kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in frame.dtypes}
        plain = kinds == {"b"} or kinds <= set("iuf")
    else:
        plain = is_array(frame) and hasattr(frame, "columns") and find_spec("pyarrow") is None
    names = list(map(str, frame.columns)) if plain else []
    asks_for_columns = options.label_column is not None or options.drop_column or options.text_column
    if not names or asks_for_columns or (len(names) > 1 and is_row_names(names[0])):
        with reading("the table"):
            table = arrow_sources.from_frame(frame) if is_pandas else arrow_sources.from_stream(frame)
        return open_arrow_table(table, None, options)
    return Contents(SlicedArray(frame), columns=names)


def _open_mapping(mapping: Mapping[object, Any], options: ReadOptions) -> Contents:
    entries = {str(key): mapping[key] for key in mapping}
    names = list(entries)
    if not options.points or not names:
        raise InputError(f"Found a mapping with the keys {listing(names) or 'none'}. Give one array of it.")

    def open_entry(name: str) -> Dataset:
        value = entries[name]
        has_rows = is_array(value) or (isinstance(value, Sequence) and not isinstance(value, str))
        if not has_rows or is_a(value, "datasets", "Dataset"):
            raise InputError(
                f"In the mapping, {name!r} is a {type(value).__name__}, where an array with a row per point was "
                f"expected. If the keys {listing(names)} are splits, give one of them."
            )
        return open_chunked(value, repr(name), options) if is_chunked(value) else _array(value, repr(name))

    if encoder := options.encoder_of("text"):
        kept, label = split_columns(names, options, "the mapping", TARGET_KEYS)
        if texts := text_columns(names, [name for name in kept if holds_texts(entries[name])], options, "the mapping"):
            columns = [entries[name] for name in texts]
            if len(columns[0]) != len(columns[-1]):
                raise InputError(f"In the mapping, {listing(texts)} differ in length. Give each a text per point.")
            account(names, [*texts, label], "column", "the mapping")
            contents = open_texts(lambda: columns, len(columns[0]), encoder, options, "the texts")
            return contents if label is None else _with_targets(contents, open_entry(label))
    ids = entries.get("input_ids", ())
    is_list = isinstance(ids, Sequence) or getattr(ids, "dtype", None) == np.object_
    if is_list and len(set(map(np.shape, ids))) > 1:
        rows = {name: np.fromiter(map(to_numpy, entries[name]), object) for name in names if name in TOKEN_KEYS}
        padded = spooled_tokens(lambda: [rows], options)
        return open_named(
            list(entries | padded), lambda name: padded.get(name) or open_entry(name), options, "the mapping"
        )
    return open_named(names, open_entry, options, "the mapping")
