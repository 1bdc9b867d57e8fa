"""Texts from any source, tokenized a block at a time into temporary files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import Any

import numpy as np

from concap_scale.data.arrays import is_array
from concap_scale.data.container import Contents, ReadOptions
from concap_scale.data.encoders import Encoder
from concap_scale.data.named import from_inputs, spooled
from concap_scale.errors import InputError

TEXTS_PER_BLOCK = 256


def holds_texts(value: Any) -> bool:
    flat = isinstance(value, Sequence) or (is_array(value) and len(value.shape) == 1)
    return flat and not isinstance(value, str) and isinstance(next(iter(value), None), str)


def open_texts(
    texts: Callable[[], Iterable[Any]], n_texts: int, encoder: Encoder, options: ReadOptions, where: object
) -> Contents:
    """Tokenize the selected texts. Each call of `texts` yields all of them: one pass finds the length to pad to."""
    if not n_texts:
        raise InputError(f"There are no texts in {where}. Give at least one.")
    indices = options.selection.indices(n_texts)
    chosen = np.zeros(indices[-1] + 1, bool)
    chosen[indices] = True

    def blocks() -> Iterator[list[str]]:
        rows = compress(enumerate(texts()), chosen)
        while block := list(islice(rows, TEXTS_PER_BLOCK)):
            for row, text in block:
                if not isinstance(text, str):
                    raise InputError(
                        f"Row {row:,} (counting from 0) of {where} has {text!r:.40} where a text was expected. "
                        "Fill it in, or remove the row."
                    )
            yield [str(text) for _, text in block]

    length = max(map(encoder.longest, blocks()))
    arrays = spooled((encoder.encode_texts(block, length) for block in blocks()), options)
    return replace(from_inputs(arrays, None, options, where, encoded=True), indices=indices, n_source_rows=n_texts)
