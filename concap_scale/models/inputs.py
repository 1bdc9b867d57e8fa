"""Matches the user's rows to a model's inputs, and refuses a value that would depend on how texts are padded."""

import inspect
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from concap_scale.errors import InputError
from concap_scale.models.failures import MODEL_FAILURES
from concap_scale.models.network import EMBEDDINGS, Network, Rows, find_embeddings, take
from concap_scale.remarks import note, refuse

_ANY_MASK = re.compile(r"(.*_)?(?<!head_)mask")

_ATTENTION_MASK = "attention_mask"
_ON_THE_LEFT = (
    "The texts are padded on the left, so their tokens do not line up from the start, and the value depends on the "
    "padding. Pad them on the right."
)


class Arguments(NamedTuple):
    """The keywords that a model's `forward` takes."""

    names: list[str]
    required: list[str]
    takes_any: bool


def arguments_of(module: nn.Module) -> Arguments:
    if isinstance(module, torch.jit.ScriptModule):
        arguments = module._c._get_method("forward").schema.arguments[1:]
        return Arguments([a.name for a in arguments], [a.name for a in arguments if not a.has_default_value()], False)
    exported = getattr(module, "exported_inputs", None)
    if exported:
        return Arguments(exported, exported, False)
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names, takes_any = [p.name for p in named], any(p.kind is p.VAR_KEYWORD for p in parameters)
    if takes_any and hasattr(module, "main_input_name"):
        # A model of transformers drops the keywords that it does not name. A PeftModel passes them on to one.
        inner = next((part for part in module.modules() if hasattr(type(part), "main_input_name")), module)
        names, takes_any = names if inner is module else arguments_of(inner).names, False
    return Arguments(names, [p.name for p in named if p.default is p.empty], takes_any)


def match_inputs(
    module: nn.Module, rows: Rows, key: str | None, layer: str | None, blocks: Iterable[Rows]
) -> tuple[str | None, str | None]:
    """Refuse rows that do not fit the model's arguments. Return the key and the layer that tangents are taken at."""
    keywords = arguments_of(module)
    _require_keywords(keywords, rows, key)
    if key is not None and _ANY_MASK.fullmatch(key):
        key = None  # A mask that is stored as floats is still not the input.
    ids, named = find_token_ids(rows, key), _find_named_embedding(module)
    embeddings = find_embeddings(module)
    if layer is None and ids is not None:
        layer = named
    if layer is None and key is None and isinstance(rows, dict):
        example = f", such as {next(iter(embeddings))}" if embeddings else ""
        raise InputError(
            f"None of the data's arrays ({', '.join(rows)}) is chosen as the input of the tangents. Name an array "
            f"of measurements with --input-key, or for token ids their embedding with --layer{example}."
        )
    masks = [name for name in keywords.names if _ANY_MASK.fullmatch(name)]
    has_mask = isinstance(rows, dict) and any(_ANY_MASK.fullmatch(name) for name in rows)
    has_tokens = key == "inputs_embeds" or (ids is not None and ids.ndim == 2 and layer is not None)
    if masks and not has_mask and has_tokens and embeddings:
        embedding = embeddings.get(named or layer or "", next(iter(embeddings.values())))
        pad = padding_of(module, embedding)
        if _is_padded((_flag_padding(block, key, embedding, pad or 0) for block in blocks), pad is not None):
            refuse(
                "padding_without_mask",
                f"The tokens are padded, and the model accepts {masks[0]} but is given none, so the value depends "
                "on the padding. Give the data as a mapping with both the ids and the mask, as a tokenizer returns it.",
            )
    return key, layer


def _require_keywords(keywords: Arguments, rows: Rows, key: str | None) -> None:
    takes = ", ".join(keywords.names) or "no keywords"
    if not isinstance(rows, dict):
        if len(keywords.required) > 1:
            raise InputError(
                f"The model needs the inputs {', '.join(keywords.required)}, but the data is one array. "
                "Give the data as a mapping with an array under each of those names, such as an .npz file."
            )
        return
    if key is not None and key not in rows:
        raise InputError(f"The data has no array {key!r}. Give --input-key one of {', '.join(rows)}.")
    unknown = [name for name in rows if name not in keywords.names]
    if unknown and not keywords.takes_any:
        raise InputError(
            f"The data has {', '.join(map(repr, unknown))}, which the model does not take. It takes {takes}. "
            "Name each array after the argument of `forward` that it is for."
        )
    missing = [name for name in keywords.required if name not in rows]
    if missing:
        raise InputError(
            f"The model needs {', '.join(missing)}, but the data has only {', '.join(rows)}. Add the missing arrays."
        )


def find_token_ids(rows: Rows, key: str | None) -> np.ndarray | None:
    """Return the array that may hold token ids. A plain array of them has been stored as floats."""
    if not isinstance(rows, dict):
        return rows if rows.ndim <= 2 and (rows == np.floor(rows)).all() and rows.min() >= 0 else None
    names = [key] if key is not None else sorted(rows, key=lambda name: name != "input_ids")
    return next((rows[name] for name in names if rows[name].dtype.kind in "iu" and not _ANY_MASK.fullmatch(name)), None)


def _find_named_embedding(module: nn.Module) -> str | None:
    """Return the name of the token embedding that the model, or a model inside it, gives by `get_input_embeddings`."""
    for part in module.modules():
        try:
            # An encoder and its decoder each run an embedding of their own, and never the one that they share.
            has_two = getattr(getattr(part, "config", None), "is_encoder_decoder", False)
            embedding = (part.get_encoder() if has_two else part).get_input_embeddings()  # type: ignore[operator]
        except (AttributeError, NotImplementedError):
            continue
        # An image or speech model may name an embedding that its input never enters.
        if isinstance(embedding, EMBEDDINGS) and getattr(part, "main_input_name", "input_ids") == "input_ids":
            return next((name for name, found in module.named_modules() if found is embedding), None)
        return None
    return None


def padding_of(module: nn.Module, embedding: nn.Module | None = None) -> int | None:
    """Return the id that the model's config, or else its token embedding, pads with."""
    configured = getattr(getattr(module, "config", None), "pad_token_id", None)
    embedding = embedding or next(iter(find_embeddings(module).values()), None)
    return getattr(embedding, "padding_idx", None) if configured is None else configured


def _flag_padding(rows: Rows, key: str | None, embedding: nn.Embedding | nn.EmbeddingBag, pad: int) -> np.ndarray:
    """Return (B, T) flags of the positions that hold the padding id, or its vector, or a vector of zeros."""
    if isinstance(rows, dict) and key == "inputs_embeds":
        return (rows[key] == embedding.weight[pad].cpu().numpy()).all(axis=-1) | ~rows[key].any(axis=-1)
    return np.atleast_2d(find_token_ids(rows, key) == pad)


def _is_padded(paddings: Iterable[np.ndarray], is_sure_of_id: bool) -> bool:
    """Whether rows end or begin in runs of padding. One such id in every row is a start or end token."""
    starts: set[int] = set()
    ends: set[int] = set()
    for padding in paddings:
        for runs, side in ((starts, padding), (ends, padding[:, ::-1])):
            runs.update(np.cumprod(side, axis=1).sum(axis=1).tolist())
            if max(runs) > 1 or (is_sure_of_id and len(runs) > 1):
                return True
    return False


def has_masked_tokens(rows: Rows) -> bool:
    if not isinstance(rows, dict) or _ATTENTION_MASK not in rows:
        return False
    return any(
        rows[key].shape[:2] == rows[_ATTENTION_MASK].shape for key in ("input_ids", "inputs_embeds") if key in rows
    )


def check_padding(network: Network, blocks: Iterable[Rows], rounding: float) -> None:
    """Look through all blocks for padding on the left, and run the shortest text with and without its padding."""
    shortest: dict[str, np.ndarray] = {}
    for rows in blocks:
        assert isinstance(rows, dict)
        kept = rows[_ATTENTION_MASK] != 0
        if (kept[:, -1] & ~kept[:, 0]).any():
            refuse("depends_on_padding", _ON_THE_LEFT)
            return
        lengths = np.where(kept.any(axis=1), kept.sum(axis=1), kept.shape[1])
        if lengths.min() < (np.count_nonzero(shortest[_ATTENTION_MASK]) if shortest else kept.shape[1]):
            shortest = {key: values[[lengths.argmin()]] for key, values in rows.items()}
    gap = _measure_effect_of_padding(network, shortest) if shortest else 0.0
    if gap > rounding:
        refuse(
            "depends_on_padding",
            f"The model's logits for a text change by {gap:.3g} when its padding is removed, so the value depends on "
            "the padding. Have the model use its mask, and not pool at the last position or at a `pad_token_id` of "
            "another tokenizer.",
        )


def _measure_effect_of_padding(network: Network, text: dict[str, np.ndarray]) -> float:
    shape, length = text[_ATTENTION_MASK].shape, np.flatnonzero(text[_ATTENTION_MASK])[-1] + 1
    bare = {key: values[:, :length] if values.shape[:2] == shape else values for key, values in text.items()}
    try:
        return float(np.abs(network.forward(text)[0] - network.forward(bare)[0]).max())
    except MODEL_FAILURES:
        note("The effect of padding was not checked, since the model fails on a text without it.")
        return 0.0


def check_left_padding(network: Network, rows: Rows, rounding: float) -> None:
    """Refuse ids that are padded on the left, if the model has a mask or takes them just as well on the right.

    The readers move the padding only of `input_ids`. A model that was trained on left padding and has no mask, as a
    recurrent one may be, takes it as a part of its input.
    """
    ids, pad = find_token_ids(rows, network.key), padding_of(network.module) or 0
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
