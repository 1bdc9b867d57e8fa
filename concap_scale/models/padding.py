"""Refuses a value that would depend on how masked texts are padded."""

from collections.abc import Iterable

import numpy as np

from concap_scale.models.network import MODEL_FAILURES, Network
from concap_scale.models.signature import Rows
from concap_scale.remarks import note, refuse

_MASK = "attention_mask"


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
            refuse(
                "depends_on_padding",
                "The texts are padded on the left, so their tokens do not line up from the start, and the value "
                "depends on the padding. Tokenize them with padding_side='right'.",
            )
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
