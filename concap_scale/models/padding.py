"""Refuses a value that would depend on how masked texts are padded."""

from collections.abc import Iterable

import numpy as np

from concap_scale.models.network import MODEL_FAILURES, Network
from concap_scale.models.signature import Rows, padding_of, take, token_ids
from concap_scale.remarks import note, refuse

_MASK = "attention_mask"
_ON_THE_LEFT = (
    "The texts are padded on the left, so their tokens do not line up from the start, and the value depends on the "
    "padding. Pad them on the right."
)


def has_masked_tokens(rows: Rows) -> bool:
    if not isinstance(rows, dict) or _MASK not in rows:
        return False
    return any(rows[key].shape[:2] == rows[_MASK].shape for key in ("input_ids", "inputs_embeds") if key in rows)


def check_padding(network: Network, blocks: Iterable[Rows], rounding: float) -> None:
    """Looks through all blocks for padding on the left, and runs the shortest text with and without its padding."""
    shortest: dict[str, np.ndarray] = {}
    for rows in blocks:
        assert isinstance(rows, dict)
        kept = rows[_MASK] != 0
        if (kept[:, -1] & ~kept[:, 0]).any():
            refuse("depends_on_padding", _ON_THE_LEFT)
            return
        lengths = np.where(kept.any(axis=1), kept.sum(axis=1), kept.shape[1])
        if lengths.min() < (np.count_nonzero(shortest[_MASK]) if shortest else kept.shape[1]):
            shortest = {key: values[[lengths.argmin()]] for key, values in rows.items()}
    gap = _change_without_padding(network, shortest) if shortest else 0.0
    if gap > rounding:
        refuse(
            "depends_on_padding",
            f"The model's logits for a text change by {gap:.3g} when its padding is removed, so the value depends on "
            "the padding. Have the model use its mask, and not pool at the last position or at a `pad_token_id` of "
            "another tokenizer.",
        )


def _change_without_padding(network: Network, text: dict[str, np.ndarray]) -> float:
    shape, length = text[_MASK].shape, np.flatnonzero(text[_MASK])[-1] + 1
    bare = {key: values[:, :length] if values.shape[:2] == shape else values for key, values in text.items()}
    try:
        return float(np.abs(network.forward(text)[0] - network.forward(bare)[0]).max())
    except MODEL_FAILURES:
        note("The effect of padding was not checked, since the model fails on a text without it.")
        return 0.0


def check_left_padding(network: Network, rows: Rows, rounding: float) -> None:
    """Refuses ids that are padded on the left, if the model has a mask or takes them just as well on the right.

    The readers move the padding only of `input_ids`. A model that was trained on left padding and has no mask, as a
    recurrent one may be, takes it as a part of its input.
    """
    ids, pad = token_ids(rows, network.key), padding_of(network.module) or 0
    if ids is None or ids.ndim != 2:
        return
    leading = np.logical_and.accumulate(ids == pad, axis=1).sum(axis=1) % ids.shape[1]
    if leading.max() < 2 or not np.ptp(leading):
        return
    text, shift = take(rows, [int(leading.argmax())]), -int(leading.max())
    if isinstance(text, dict):
        moved: Rows = {key: np.roll(x, shift, 1) if x.shape[1:2] == ids.shape[1:] else x for key, x in text.items()}
    else:
        moved = np.roll(text, shift, axis=1)
    has_mask = isinstance(text, dict) and any("mask" in key for key in text)
    if has_mask or np.abs(network.forward(text)[0] - network.forward(moved)[0]).max() <= rounding:
        refuse("depends_on_padding", _ON_THE_LEFT)
