"""Tokenizes texts, and brings token ids into the one form that is measured.

That form is padded on the right with the model's own padding id, and has a mask. A concept is judged on other texts,
position by position, so any other padding would change the value.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, islice
from typing import Any

import numpy as np

from concap_scale.data.arrays import is_array
from concap_scale.data.blocks import Computed, Dataset, map_rows, read_blocks
from concap_scale.data.contents import Contents, ReadOptions, Text
from concap_scale.data.named import make_contents, spool_blocks
from concap_scale.errors import InputError
from concap_scale.remarks import is_accepted, note, refuse

# The inputs with a value for each token. In a block, each is a matrix or a vector of arrays.
TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "special_tokens_mask")
TEXTS_PER_BLOCK = 256
_SHOWN_CHARACTERS = 200  # of each text, which the run keeps in order to show it
_MASK = "attention_mask"
_SEARCHED_ROWS = 1024


def holds_texts(value: Any) -> bool:
    is_flat = isinstance(value, Sequence) or (is_array(value) and len(value.shape) == 1)
    return is_flat and not isinstance(value, str) and isinstance(next(iter(value), None), str)


def open_texts(
    columns: Callable[[], Sequence[Iterable[Any]]], n_rows: int, options: ReadOptions, where: object
) -> Contents:
    """Tokenize the selected rows of one column of texts, or of two for pairs, into temporary files.

    Each call of `columns` gives them from their start, since a first pass finds the length to pad to.
    """
    tokenizer = options.tokenizer
    assert tokenizer is not None
    if not n_rows:
        raise InputError(f"There are no texts in {where}. Give at least one.")
    indices = options.selection.indices(n_rows)
    is_chosen = np.zeros(indices[-1] + 1, bool)
    is_chosen[indices] = True

    def read_text(row: int, cells: tuple[object, ...]) -> Text:
        for cell in cells:
            if not isinstance(cell, str):
                raise InputError(
                    f"Row {row:,} (counting from 0) of {where} has {cell!r:.40} where a text was expected. "
                    "Fill it in, or remove the row."
                )
        return str(cells[0]) if len(cells) == 1 else (str(cells[0]), str(cells[1]))

    def read_texts() -> Iterator[list[Text]]:
        rows = compress(enumerate(zip(*columns(), strict=True)), is_chosen)
        while block := [read_text(row, cells) for row, cells in islice(rows, TEXTS_PER_BLOCK)]:
            yield block

    length, beginnings = 0, []
    for block in read_texts():
        length = max(length, tokenizer.longest(block))
        beginnings += [(text if isinstance(text, str) else " | ".join(text))[:_SHOWN_CHARACTERS] for text in block]
    arrays = spool_blocks((tokenizer.encode_texts(block, length) for block in read_texts()), options)
    contents = make_contents(arrays, options, where, encoded=True)
    return replace(contents, indices=indices, n_source_rows=n_rows, files=beginnings)


def spool_tokens(blocks: Callable[[], Iterable[Mapping[str, np.ndarray]]], options: ReadOptions) -> dict[str, Dataset]:
    """Copy blocks with `input_ids` to temporary files, padded to the longest row. Each call of `blocks` yields all."""
    lengths = {np.size(row) for block in blocks() for row in block["input_ids"]}
    if len(lengths) < 2:
        return spool_blocks(blocks(), options)
    padders = _make_padders(max(lengths), options.model().padding_id)

    def pad_block(block: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        own_lengths = np.array([len(row) for row in block["input_ids"]])
        mask = (np.arange(own_lengths.max()) < own_lengths[:, None]).astype(np.int64)
        return {name: padders[name](rows) if name in padders else rows for name, rows in {_MASK: mask, **block}.items()}

    return spool_blocks(map(pad_block, blocks()), options)


def lengthen_tokens(contents: Contents, length: int, pad_id: int | None) -> Contents:
    """Pad tokens that have one length already to a greater one, as they are read."""
    padders = _make_padders(length, pad_id)
    inputs = {_MASK: map_rows(contents.inputs["input_ids"], np.ones_like), **contents.inputs}
    inputs = {name: map_rows(array, padders[name]) if name in padders else array for name, array in inputs.items()}
    return replace(contents, data=inputs["input_ids"], inputs=inputs)


def _make_padders(length: int, pad_id: int | None) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """Return a function for each of `TOKEN_KEYS` that pads a block of its rows to `length`."""

    def pad_rows(rows: np.ndarray, fill: int) -> np.ndarray:
        padded = np.full((len(rows), length), fill, rows[0].dtype if rows.dtype == object else rows.dtype)
        for out, row in zip(padded, rows, strict=True):
            out[: len(row)] = row
        return padded

    if pad_id is None:
        note("Token ids of different lengths are padded with 0, since the model names no padding id.")
    fills = dict.fromkeys(TOKEN_KEYS, 0) | {"input_ids": pad_id or 0}
    return {name: partial(pad_rows, fill=fill) for name, fill in fills.items()}


def normalise_padding(contents: Contents, options: ReadOptions) -> Contents:
    """Give padded tokens a mask, move their padding to the right, and fill it with the model's padding id."""
    inputs, data = dict(contents.inputs), contents.data
    may_be_ids = not inputs and len(data.shape) == 2 and not np.modf(data.read(0, 16))[0].any()
    if contents.encoded or not (may_be_ids or "input_ids" in inputs or "inputs_embeds" in inputs):
        return contents
    model = options.model()
    if may_be_ids and list(model.keywords[:1]) == ["input_ids"] and (options.like is None or options.like.inputs):
        inputs = {"input_ids": map_rows(data, lambda rows: rows.astype(np.int64))}
    if _MASK not in inputs and _MASK in model.keywords and "input_ids" in inputs:
        inputs |= _derive_mask(inputs["input_ids"], model.padding_id, options)
    tokens = inputs.get("input_ids") or inputs.get("inputs_embeds")
    if tokens is None or _MASK not in inputs or inputs[_MASK].shape != tokens.shape[:2]:
        return contents
    if not is_accepted("depends_on_padding"):
        mask = inputs[_MASK]
        for name, array in inputs.items():
            if array.shape[:2] == mask.shape and (name in TOKEN_KEYS or array is tokens):
                inputs[name] = _move_padding_right(array, mask, model.padding_id if name == "input_ids" else None)
    return replace(contents, data=inputs.get("input_ids", data), inputs=inputs)


def _flag_end_runs(ids: np.ndarray, pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (B, T) flags of the run of `pad_id` that begins each row, and of the run that ends it."""
    is_pad = ids == pad_id
    return np.logical_and.accumulate(is_pad, axis=1), np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]


def _derive_mask(ids: Dataset, pad_id: int | None, options: ReadOptions) -> dict[str, Dataset]:
    """Return the mask of ids that are padded with the model's `pad_id`, or nothing if they are not padded."""
    if len(ids.shape) != 2 or is_accepted("padding_without_mask"):
        return {}
    if pad_id is not None:
        runs: tuple[set[int], set[int]] = set(), set()  # the lengths of the runs on the left, and on the right
        for _, block in read_blocks(ids):
            for lengths, flags in zip(runs, _flag_end_runs(block, pad_id), strict=True):
                lengths.update(flags.sum(axis=1).tolist())
        # One such id at the same end of every row is a start or end token.
        left, right = (lengths not in ({0}, {1}) for lengths in runs)

        def mask_rows(rows: np.ndarray) -> np.ndarray:
            leading, trailing = _flag_end_runs(rows, pad_id)
            return (~((leading & left) | (trailing & right))).astype(np.int64)

        if left or right:
            return {_MASK: map_rows(ids, mask_rows)}
    _refuse_other_padding(ids.read(0, _SEARCHED_ROWS))
    return {_MASK: map_rows(ids, np.ones_like)} if options.like and _MASK in options.like.inputs else {}


def _refuse_other_padding(ids: np.ndarray) -> None:
    """Refuse an id that comes only in long runs at the ends of rows, yet is not the model's padding id."""
    doubled = [pair[pair[:, 0] == pair[:, -1], 0] for pair in (ids[:, :2], ids[:, -2:])]
    values, counts = np.unique(np.concatenate(doubled), return_counts=True)
    for candidate in values[counts > max(1, len(ids) / 20)].tolist():
        at_the_ends = np.logical_or(*_flag_end_runs(ids, candidate))
        if np.array_equal(at_the_ends, ids == candidate) and ids.shape[1] > 2:
            refuse(
                "padding_without_mask",
                f"The tokens seem to be padded with {candidate}, which is not the model's padding id, and have no "
                "attention_mask. Give the data as a mapping with both the ids and the mask, as a tokenizer returns it.",
            )


def _move_padding_right(array: Dataset, mask: Dataset, fill: int | None) -> Dataset:
    """Turn each row so that it begins at its first token. With `fill`, that id follows its last token."""

    def read_rows(start: int, stop: int) -> np.ndarray:
        kept = mask.read(start, stop) != 0
        each, length = np.arange(len(kept))[:, None], kept.shape[1]
        order = (np.arange(length) + kept.argmax(axis=1)[:, None]) % length
        values = array.read(start, stop)[each, order]
        if fill is not None:
            values[_flag_end_runs(kept[each, order], False)[1]] = fill
        return values

    return Computed(array.shape, array.dtype, read_rows)
