"""Matches the user's rows to a model's inputs: its keywords, its token embedding and its mask."""

import inspect
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from concap_scale.errors import InputError
from concap_scale.remarks import refuse

# One array is the model's only argument. The arrays of a dict are passed as keywords.
Rows = np.ndarray | dict[str, np.ndarray]

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_MASK = re.compile(r"(.*_)?(?<!head_)mask")


def count(rows: Rows) -> int:
    return len(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def take(rows: Rows, chosen: slice | list[int]) -> Rows:
    return {key: values[chosen] for key, values in rows.items()} if isinstance(rows, dict) else rows[chosen]


def join_rows(batches: list[Rows]) -> Rows:
    if isinstance(batches[0], dict):
        return {key: np.concatenate([rows[key] for rows in batches]) for key in batches[0]}
    return np.concatenate(batches)  # type: ignore[arg-type]


def n_bytes(rows: Rows) -> int:
    return sum(values.nbytes for values in rows.values()) if isinstance(rows, dict) else rows.nbytes


class Arguments(NamedTuple):
    names: list[str]
    required: list[str]
    takes_any: bool


def arguments_of(module: nn.Module) -> Arguments:
    if isinstance(module, torch.jit.ScriptModule):
        arguments = module._c._get_method("forward").schema.arguments[1:]
        return Arguments([a.name for a in arguments], [a.name for a in arguments if not a.has_default_value()], False)
    if exported := getattr(module, "exported_inputs", None):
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
    """Refuses rows that do not fit the model's arguments. Returns the key and the layer that tangents are taken at."""
    keywords = arguments_of(module)
    _require_keywords(keywords, rows, key)
    if key is not None and _MASK.fullmatch(key):
        key = None  # A mask that is stored as floats is still not the input.
    ids, named = token_ids(rows, key), _named_embedding(module)
    embeddings = {name: part for name, part in module.named_modules() if isinstance(part, EMBEDDINGS)}
    if layer is None and ids is not None:
        layer = named
    if layer is None and key is None and isinstance(rows, dict):
        example = f", such as {next(iter(embeddings))}" if embeddings else ""
        raise InputError(
            f"None of the data's arrays ({', '.join(rows)}) is chosen as the input of the tangents. Name an array "
            f"of measurements with --input-key, or for token ids their embedding with --layer{example}."
        )
    masks = [name for name in keywords.names if _MASK.fullmatch(name)]
    has_mask = isinstance(rows, dict) and any(_MASK.fullmatch(name) for name in rows)
    has_tokens = key == "inputs_embeds" or (ids is not None and ids.ndim == 2 and layer is not None)
    if masks and not has_mask and has_tokens and embeddings:
        embedding = embeddings.get(named or layer or "", next(iter(embeddings.values())))
        pad = padding_of(module, embedding)
        if _is_padded((_padding(block, key, embedding, pad or 0) for block in blocks), pad is not None):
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
    if missing := [name for name in keywords.required if name not in rows]:
        raise InputError(
            f"The model needs {', '.join(missing)}, but the data has only {', '.join(rows)}. Add the missing arrays."
        )


def token_ids(rows: Rows, key: str | None) -> np.ndarray | None:
    """The array that may hold token ids. A plain array of them has been stored as floats."""
    if not isinstance(rows, dict):
        return rows if rows.ndim <= 2 and (rows == np.floor(rows)).all() and rows.min() >= 0 else None
    names = [key] if key is not None else sorted(rows, key=lambda name: name != "input_ids")
    return next((rows[name] for name in names if rows[name].dtype.kind in "iu" and not _MASK.fullmatch(name)), None)


def _named_embedding(module: nn.Module) -> str | None:
    """The token embedding that the model names by `get_input_embeddings`, or that the one model inside it names."""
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
    """The id that the model's config, or else its token embedding, pads with."""
    configured = getattr(getattr(module, "config", None), "pad_token_id", None)
    embedding = embedding or next((part for part in module.modules() if isinstance(part, EMBEDDINGS)), None)
    return getattr(embedding, "padding_idx", None) if configured is None else configured


def _padding(rows: Rows, key: str | None, embedding: nn.Embedding | nn.EmbeddingBag, pad: int) -> np.ndarray:
    """(B, T) flags of the positions that hold the padding id, or its vector, or a vector of zeros."""
    if isinstance(rows, dict) and key == "inputs_embeds":
        return (rows[key] == embedding.weight[pad].cpu().numpy()).all(axis=-1) | ~rows[key].any(axis=-1)
    return np.atleast_2d(token_ids(rows, key) == pad)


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
