"""Sources that hold several arrays: chooses one of them, or takes them as inputs that the model gets by keyword."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from concap_scale.data.arrays import Spool
from concap_scale.data.blocks import Dataset
from concap_scale.data.columns import TARGET_NAMES, split_columns
from concap_scale.data.contents import Contents, ReadOptions, account_for, list_names, require_input
from concap_scale.errors import InputError
from concap_scale.remarks import note, refuse

TARGET_KEYS = ("y", *TARGET_NAMES)
_MASK_ROWS = 16
_KEYWORD_ONLY = ("input_ids", "inputs_embeds")
# Arrays with such names are separate data sets that share a file, and no model takes them as keywords.
_NOT_A_KEYWORD = re.compile(r"arr_\d+|(.*_|[xy])?(train|test|val|valid|validation)(_.*|[xy])?", re.IGNORECASE)


def open_members(
    file: object,
    key: str | None,
    members: Mapping[str, Any],
    open_member: Callable[[str], Dataset],
    options: ReadOptions,
) -> Contents:
    """Open the array of a file that `key` names, or its only one. For points it may also be a group of arrays.

    `members` has something with a `shape` under the path of each array, and `open_member` opens an array by its path.
    """
    if not members:
        raise InputError(f"{file} holds no arrays. Check that it is the right file.")
    prefix = (key or "").strip("/")
    group = {name.rpartition("/")[2]: name for name in members if name.rpartition("/")[0] == prefix}
    are_keywords = all(name.isidentifier() and not _NOT_A_KEYWORD.fullmatch(name) for name in group)
    has_input = any(name.lower() not in TARGET_KEYS for name in group)
    if options.for_points and are_keywords and has_input and (len(group) > 1 or options.input_key in group):
        account_for(members, set(group.values()), "array", f"the data from {file}")
        where = f"{file}:{prefix}" if prefix else file
        advice = f"To read one array alone, name it as {file}:KEY."
        return open_named(list(group), lambda name: open_member(group[name]), options, where, advice)

    found = [name for name in members if key is None or name in (key, prefix)]
    if len(found) != 1:
        problem = f"holds {len(members)} arrays" if key is None else f"has no array {key!r}"
        candidates = list_names(f"{name} {tuple(members[name].shape or ())}" for name in sorted(members))
        raise InputError(f"{file} {problem}. Name one as {file}:KEY, out of: {candidates}.")
    if options.for_points:
        account_for(members, found, "array", f"the data from {file}")
    return Contents(open_member(found[0]))


def open_named(
    names: list[str], open_entry: Callable[[str], Dataset], options: ReadOptions, where: object, advice: str = ""
) -> Contents:
    """Open the entries of a mapping or a group as inputs and targets."""
    is_y_an_input = "y" in options.like.inputs if options.like else options.separate_targets
    kept, label = split_columns(names, options, where, TARGET_NAMES if is_y_an_input else TARGET_KEYS)
    every = {name: open_entry(name) for name in names if name in kept or name == label}
    account_for(names, every, "array", where)
    if len({array.shape[:1] for array in every.values()}) > 1:
        shapes = list_names(f"{name} {array.shape}" for name, array in every.items())
        raise InputError(
            f"The arrays of {where} differ in length: {shapes}. Give each a row per point, or leave one out with "
            f"--drop-column. {advice}".strip()
        )
    targets = None if label is None else every.pop(label)
    return replace(make_contents(every, options, where), targets=targets)


def make_contents(
    arrays: dict[str, Dataset], options: ReadOptions, where: object, *, encoded: bool = False
) -> Contents:
    """Make contents of named inputs. A lone one goes to the model by position, unless it needs its keyword."""
    require_input(arrays, where)
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"In {where}, {name!r} holds values of type {array.dtype}. Convert them to real numbers, or leave "
                f"them out with --drop-column {name}."
            )
    first = "input_ids" if "input_ids" in arrays else next(iter(arrays))
    plain = len(arrays) == 1 and not encoded and options.input_key is None and first not in _KEYWORD_ONLY
    return Contents(arrays[first], inputs={} if plain else arrays, has_columns=True, encoded=encoded)


def choose_input(inputs: Mapping[str, Dataset], input_key: str | None, *, at_layer: bool) -> str | None:
    """Return the keyword of the input at which tangents are taken, or None if they must be taken at a layer."""
    if input_key is not None:
        if input_key not in inputs:
            found = f"the data has the inputs {list_names(inputs)}" if inputs else "the data is one array with no name"
            raise InputError(f"--input-key is {input_key!r}, but {found}. Correct it, or leave it out.")
        if input_key.endswith("_ids") and inputs[input_key].dtype.kind != "f":
            raise InputError(
                f"--input-key is {input_key!r}, but ids have no tangent. Leave it out, and name the layer that "
                "embeds them with --layer."
            )
        return input_key
    masks = [name for name in inputs if "mask" in name.lower()]
    floating = [name for name, array in inputs.items() if array.dtype.kind == "f" and name not in masks]
    key = floating[0] if len(floating) == 1 else None
    if at_layer:
        return key
    if len(floating) > 1:
        raise InputError(
            f"The data has {len(floating)} floating inputs: {list_names(floating)}. Name the one to take tangents at "
            "with --input-key, or a layer with --layer. Leave out what the model does not take with --drop-column."
        )
    for name in masks:
        if inputs[name].dtype.kind == "f" and len(np.unique(inputs[name].read(0, _MASK_ROWS))) > 2:
            refuse(
                "input_guessed",
                f"The input {name!r} is named like a mask, but has more than two values, so tangents could be taken "
                f"there or at {key or 'a layer'}. Say where to take them with --input-key.",
            )
    if key is not None and len(inputs) > 1:
        note(f"Of the inputs {list_names(inputs)}, tangents are taken at {key!r} alone.")
    return key


def keep_vectors(contents: Contents) -> Contents:
    """Keep the one input that has a vector in each row. The single numbers beside it only describe the rows."""
    vectors = [name for name, array in contents.inputs.items() if math.prod(array.shape[1:]) > 1]
    if len(vectors) != 1:
        raise InputError(
            f"Of the columns {list_names(contents.inputs)}, {len(vectors) or 'none'} hold vectors, and the embeddings "
            "are one such column. Name it as FILE:COLUMN, or leave the others out with --drop-column."
        )
    account_for(contents.inputs, vectors, "column", "the embeddings")
    return replace(contents, data=contents.inputs[vectors[0]], inputs={})


def spool_blocks(blocks: Iterable[Mapping[str, np.ndarray]], options: ReadOptions) -> dict[str, Dataset]:
    """Copy blocks of named arrays to temporary files. The name of plain data is the empty string."""
    spools: dict[str, Spool] = {}
    n_rows = 0
    for block in blocks:
        spools = spools or {name: Spool(options.stack) for name in block}
        lengths = {len(rows) for rows in block.values()}
        if block.keys() != spools.keys() or len(lengths) > 1:
            found = list_names(f"{name} {rows.shape}" for name, rows in block.items())
            raise InputError(
                f"The batch that starts at sample {n_rows:,} holds {found}. Expected {list_names(spools)}, each with "
                "a row per sample. Give every sample the same entries."
            )
        for name, rows in block.items():
            spool = spools[name]
            if n_rows and (rows.shape[1:] != spool.row_shape or not np.can_cast(rows.dtype, spool.dtype)):
                raise InputError(
                    f"Sample {n_rows:,} {f'of {name!r} ' if name else ''}is {rows.dtype} of shape {rows.shape[1:]}, "
                    f"but those before it are {spool.dtype} of shape {spool.row_shape}. Resize, pad or cast them "
                    "alike. Of a loader's items, only a DataLoader's and (x, y) pairs of equal length count as batches."
                )
            spool.append(rows.astype(spool.dtype, copy=False) if n_rows else rows)
        n_rows += lengths.pop()
    if not n_rows:
        raise InputError("The data gave no samples. If it is an iterator that was used before, make a new one.")
    return {name: spool.finish() for name, spool in spools.items()}
