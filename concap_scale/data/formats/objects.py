"""Choosing the reader for an object in memory."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from concap_scale.data.arrays import SlicedArray, is_array, is_pair, to_numpy
from concap_scale.data.columns import doubt_features, is_row_names, split_columns, text_column
from concap_scale.data.container import Contents, ReadOptions, listing
from concap_scale.data.dataset import Dataset
from concap_scale.data.encoders import Encoder
from concap_scale.data.formats import arrow_sources, loaders
from concap_scale.data.formats.arrow_tables import open_arrow_table
from concap_scale.data.formats.texts import holds_texts, open_texts
from concap_scale.data.named import TARGET_KEYS, open_named
from concap_scale.data.targets import from_categories
from concap_scale.errors import InputError


def open_object(source: Any, options: ReadOptions) -> Contents:
    if _is_a(source, "pandas", "DataFrame"):
        return _open_frame(source, options)
    if _is_a(source, "datasets", "Dataset"):
        if source.format["type"] == "custom":  # Its transform runs only when a sample is read.
            return loaders.open_loader(source, options)
        return open_arrow_table(arrow_sources.from_dataset(source), None, options)
    if _is_a(source, "pyarrow", "Table"):
        return open_arrow_table(arrow_sources.from_table(source), None, options)
    if _is_a(source, "zarr", "Group"):
        source = dict(sorted(source.arrays()))
    if isinstance(source, Mapping):
        return _open_mapping(source, options)
    if (encoder := options.encoder_of("text")) and holds_texts(source):
        return _open_text_list(source, None, encoder, options)
    if encoder and _is_pair_with_texts(source):
        return _open_text_list(source[0], _array(source[1], "the targets"), encoder, options)
    if encoder and isinstance(source, list | tuple) and source and holds_texts(source[0]):
        return loaders.open_loader(source, options)
    if is_array(source):
        return Contents(_array(source, "the array") if options.classes else SlicedArray(source))
    if hasattr(source, "read") and hasattr(source, "shape"):
        return Contents(source)
    if is_pair(source) or _is_pair_with_named_inputs(source):
        return _open_pair(source[0], source[1], options)
    if isinstance(source, list | tuple | range) and not loaders.holds_samples(source):
        return Contents(_array(source, "the list"))
    if options.classes and holds_texts(source):
        return Contents(_array(list(source), "the list"))
    if loaders.is_loader(source):
        return loaders.open_loader(source, options)
    raise InputError(
        f"Found a {type(source).__name__} where data was expected. Give an array, a path, a table, a mapping of "
        "arrays, a torch Dataset or DataLoader, or an iterable of samples."
    )


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _is_pair_with_texts(value: Any) -> bool:
    """Whether `value` is (texts, labels), as opposed to two (text, label) samples."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not holds_texts(value[0]):
        return False
    return all(isinstance(text, str) for text in value[0]) and (isinstance(value, tuple) or len(value[0]) != 2)


def _array(value: Any, name: str) -> Dataset:
    if hasattr(categorical := getattr(value, "cat", value), "categories"):
        return from_categories(np.asarray(categorical.codes), list(categorical.categories))
    if is_array(value):
        return SlicedArray(value, name)
    try:
        return SlicedArray(np.array([to_numpy(row) for row in value]))
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length. Pad or cut them to one shape.") from error


def _is_pair_with_named_inputs(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], Mapping) and is_array(value[1])


def _open_pair(x: Any, y: Any, options: ReadOptions) -> Contents:
    contents, targets = open_object(x, options), _array(y, "the targets")
    if targets.shape[0] != (n_rows := contents.n_source_rows or contents.data.shape[0]):
        raise InputError(f"There are {targets.shape[0]:,} targets for {n_rows:,} rows of data. Give one per row.")
    return replace(contents, targets=targets)


def _open_frame(frame: Any, options: ReadOptions) -> Contents:
    """A frame of plain numbers is an array already, however wide, and needs no pyarrow."""
    names = list(map(str, frame.columns))
    numeric = len({dtype == np.bool_ for dtype in frame.dtypes}) == 1 and all(
        isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes
    )
    asks_for_columns = options.label_column is not None or options.drop_column or options.text_column is not None
    if not numeric or asks_for_columns or (len(names) > 1 and is_row_names(names[0])):
        return open_arrow_table(arrow_sources.from_frame(frame), None, options)
    if not options.classes:
        doubt_features(names, frame.iloc[:, 0].to_numpy(), "the DataFrame")
    return Contents(SlicedArray(frame), columns=names)


def _open_mapping(mapping: Mapping[Any, Any], options: ReadOptions) -> Contents:
    keys = {str(key): key for key in mapping}
    if not options.points or not keys:
        raise InputError(f"Found a mapping with the keys {listing(keys) or 'none'}. Give one array of it.")

    def open_entry(name: str) -> Dataset:
        value = mapping[keys[name]]
        has_rows = is_array(value) or (isinstance(value, Sequence) and not isinstance(value, str))
        if not has_rows or _is_a(value, "datasets", "Dataset"):
            raise InputError(
                f"In the mapping, {name!r} is a {type(value).__name__}, where an array with a row per point was "
                f"expected. If the keys {listing(keys)} are splits, give one of them."
            )
        return _array(value, repr(name))

    if encoder := options.encoder_of("text"):
        kept, label = split_columns(list(keys), options, "the mapping", TARGET_KEYS)
        texts = [name for name in kept if holds_texts(mapping[keys[name]])]
        if column := text_column(list(keys), texts, options, "the mapping"):
            targets = None if label is None else open_entry(label)
            return _open_text_list(mapping[keys[column]], targets, encoder, options)
    return open_named(list(keys), open_entry, options, "the mapping")


def _open_text_list(texts: Any, targets: Dataset | None, encoder: Encoder, options: ReadOptions) -> Contents:
    if targets is not None and targets.shape[0] != len(texts):
        raise InputError(f"There are {targets.shape[0]:,} targets for {len(texts):,} texts. Give one per text.")
    contents = open_texts(lambda: iter(texts), len(texts), encoder, options, "the texts")
    return replace(contents, targets=targets)
