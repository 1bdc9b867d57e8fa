"""Token ids in the one form that is measured: padded on the right, with the model's own padding id and a mask.

A concept is judged on other texts, position by position. So any other padding would change the value.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, islice

import numpy as np

from concap_scale.data.arrays import is_array
from concap_scale.data.blocks import Computed, Dataset, blocks, mapped
from concap_scale.data.contents import Contents, Encoder, ModelTraits, ReadOptions, Text
from concap_scale.data.named import from_inputs, spooled
from concap_scale.errors import InputError
from concap_scale.remarks import is_accepted, note, refuse

# The inputs with a value for each token. In a block, each is a matrix or a vector of arrays.
TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "special_tokens_mask")
_MASK = "attention_mask"
_SEARCHED_ROWS = 1024


def spooled_tokens(
    batches: Callable[[], Iterable[Mapping[str, np.ndarray]]], options: ReadOptions
) -> dict[str, Dataset]:
    """As `spooled`, for blocks with `input_ids`. Each call of `batches` yields all: one pass finds the longest row."""
    lengths = {np.size(row) for block in batches() for row in block["input_ids"]}
    if len(lengths) < 2:
        return spooled(batches(), options)
    pad = _padders(max(lengths), options.model().padding_id)

    def padded(block: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        block = {"attention_mask": _mask_of(block["input_ids"]), **block}
        return {name: pad[name](rows) if name in pad else rows for name, rows in block.items()}

    return spooled(map(padded, batches()), options)


def lengthened(contents: Contents, length: int, pad_id: int | None) -> Contents:
    """Tokens of one length, padded to a greater one as they are read."""
    pad = _padders(length, pad_id)
    inputs = {"attention_mask": mapped(contents.inputs["input_ids"], np.ones_like), **contents.inputs}
    inputs = {name: mapped(array, pad[name]) if name in pad else array for name, array in inputs.items()}
    return replace(contents, data=inputs["input_ids"], inputs=inputs)


def with_usual_padding(contents: Contents, options: ReadOptions) -> Contents:
    """Give padded tokens a mask, move their padding to the right, and fill it with the model's padding id."""
    inputs, data = dict(contents.inputs), contents.data
    is_plain = not inputs and len(data.shape) == 2 and not (data.read(0, 16) % 1).any()
    if contents.encoded or not (is_plain or "input_ids" in inputs or "inputs_embeds" in inputs):
        return contents
    model = options.model()
    if is_plain and list(model.keywords[:1]) == ["input_ids"] and (options.like is None or options.like.inputs):
        inputs = {"input_ids": mapped(data, lambda rows: rows.astype(np.int64))}
    if _MASK not in inputs and _MASK in model.keywords and "input_ids" in inputs:
        inputs |= _mask_from_ids(inputs["input_ids"], model, options)
    tokens = inputs.get("input_ids") or inputs.get("inputs_embeds")
    if tokens is None or _MASK not in inputs or inputs[_MASK].shape != tokens.shape[:2]:
        return contents
    if not is_accepted("depends_on_padding"):
        mask = inputs[_MASK]
        for name, array in inputs.items():
            if array.shape[:2] == mask.shape and (name in TOKEN_KEYS or array is tokens):
                inputs[name] = _padded_on_the_right(array, mask, model.padding_id if name == "input_ids" else None)
    return replace(contents, data=inputs.get("input_ids", data), inputs=inputs)


def _padding_at_the_ends(ids: np.ndarray, pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (B, T) flags of the run of `pad_id` that begins each row, and of the run that ends it."""
    is_pad = ids == pad_id
    return np.logical_and.accumulate(is_pad, axis=1), np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]


def _mask_from_ids(ids: Dataset, model: ModelTraits, options: ReadOptions) -> dict[str, Dataset]:
    """Return the mask of ids that are padded with the model's id, or nothing if they are not padded."""
    if len(ids.shape) != 2 or is_accepted("padding_without_mask"):
        return {}
    runs: tuple[set[int], set[int]] = set(), set()
    for _, block in blocks(ids) if model.padding_id is not None else ():
        for lengths, flags in zip(runs, _padding_at_the_ends(block, model.padding_id or 0), strict=True):
            lengths.update(flags.sum(axis=1).tolist())
    # One such id at the same end of every row is a start or end token.
    left, right = (len(lengths) > 1 or max(lengths, default=0) > 1 for lengths in runs)
    if not (left or right):
        _refuse_other_padding(ids.read(0, _SEARCHED_ROWS))
        return {_MASK: mapped(ids, np.ones_like)} if options.like and _MASK in options.like.inputs else {}

    def mask_of(rows: np.ndarray) -> np.ndarray:
        leading, trailing = _padding_at_the_ends(rows, model.padding_id or 0)
        return (~((leading & left) | (trailing & right))).astype(np.int64)

    return {_MASK: mapped(ids, mask_of)}


def _refuse_other_padding(ids: np.ndarray) -> None:
    """Refuse an id that comes only in long runs at the ends of rows, yet is not the model's padding id."""
    doubled = [pair[pair[:, 0] == pair[:, -1], 0] for pair in (ids[:, :2], ids[:, -2:])]
    values, counts = np.unique(np.concatenate(doubled), return_counts=True)
    for candidate in values[counts > max(1, len(ids) / 20)].tolist():
        at_the_ends = np.logical_or(*_padding_at_the_ends(ids, candidate))
        if np.array_equal(at_the_ends, ids == candidate) and ids.shape[1] > 2:
            refuse(
                "padding_without_mask",
                f"The tokens seem to be padded with {candidate}, which is not the model's padding id, and have no "
                "attention_mask. Give the data as a mapping with both the ids and the mask, as a tokenizer returns it.",
            )


def _padded_on_the_right(array: Dataset, mask: Dataset, fill: int | None) -> Dataset:
    """Turn each row so that it begins at its first token. With `fill`, that id follows its last token."""

    def rows(start: int, stop: int) -> np.ndarray:
        kept = mask.read(start, stop) != 0
        each, length = np.arange(len(kept))[:, None], kept.shape[1]
        order = (np.arange(length) + kept.argmax(axis=1)[:, None]) % length
        values = array.read(start, stop)[each, order]
        if fill is not None:
            values[_padding_at_the_ends(kept[each, order], False)[1]] = fill
        return values

    return Computed(array.shape, array.dtype, rows)


def _padders(length: int, pad_id: int | None) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    if pad_id is None:
        note("Token ids of different lengths are padded with 0, since the model names no padding id.")
    fills = dict.fromkeys(TOKEN_KEYS, 0) | {"input_ids": pad_id or 0}
    return {name: partial(_pad, length=length, fill=fill) for name, fill in fills.items()}


def _mask_of(ids: np.ndarray) -> np.ndarray:
    lengths = np.array([len(row) for row in ids])
    return (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)


def _pad(rows: np.ndarray, length: int, fill: int) -> np.ndarray:
    padded = np.full((len(rows), length), fill, rows[0].dtype if rows.dtype == object else rows.dtype)
    for out, row in zip(padded, rows, strict=True):
        out[: len(row)] = row
    return padded


TEXTS_PER_BLOCK = 256
_SHOWN_CHARACTERS = 200  # of each text, which the run keeps in order to show it


def holds_texts(value: object) -> bool:
    flat = isinstance(value, Sequence) or (is_array(value) and len(value.shape) == 1)
    return flat and not isinstance(value, str) and isinstance(next(iter(value), None), str)  # type: ignore[call-overload]


def open_texts(
    columns: Callable[[], Sequence[Iterable[object]]],
    n_texts: int,
    encoder: Encoder,
    options: ReadOptions,
    where: object,
) -> Contents:
    """Tokenize the selected rows of one column of texts, or of two for pairs.

    Each call of `columns` gives them from their start: one pass finds the length to pad to.
    """
    if not n_texts:
        raise InputError(f"There are no texts in {where}. Give at least one.")
    indices = options.selection.indices(n_texts)
    chosen = np.zeros(indices[-1] + 1, bool)
    chosen[indices] = True

    def texts() -> Iterator[Text]:
        for row, cells in compress(enumerate(zip(*columns(), strict=True)), chosen):
            for cell in cells:
                if not isinstance(cell, str):
                    raise InputError(
                        f"Row {row:,} (counting from 0) of {where} has {cell!r:.40} where a text was expected. "
                        "Fill it in, or remove the row."
                    )
            yield str(cells[0]) if len(cells) == 1 else (str(cells[0]), str(cells[1]))

    def blocks() -> Iterator[list[Text]]:
        rest = texts()
        while block := list(islice(rest, TEXTS_PER_BLOCK)):
            yield block

    length, beginnings = 0, []
    for block in blocks():
        length = max(length, encoder.longest(block))
        beginnings += [(text if isinstance(text, str) else " | ".join(text))[:_SHOWN_CHARACTERS] for text in block]
    arrays = spooled((encoder.encode_texts(block, length) for block in blocks()), options)
    contents = from_inputs(arrays, None, options, where, encoded=True)
    return replace(contents, indices=indices, n_source_rows=n_texts, files=beginnings)
