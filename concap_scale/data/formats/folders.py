"""Folders that hold one data set: a table in parts, CIFAR's batches, or images with a class per subfolder."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from concap_scale.data.contents import Contents, ReadOptions, account_for, list_names
from concap_scale.data.formats import arrow, binary, images
from concap_scale.data.targets import NamedClasses
from concap_scale.errors import InputError
from concap_scale.remarks import note, refuse

_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX(/|$)|__pycache__(/|$))")
_NO_POINTS = re.compile(
    rf"{_HIDDEN.pattern}|\.(md|txt|html|json|db|ini|py|sh|ipynb|log|ya?ml|toml|cfg|pdf|crc|md5|sha256|lock)$"
    r"|(?i:\.(rst|cff|bib)$|^(licen[cs]e|readme|citation|copying|makefile)[^/]*$)|(^|/)metadata\.\w+$"
    r"|^(cache-|_[^/]*$|test(_batch)?\.bin$)"  # the caches of `datasets`, Spark's markers, and CIFAR's test split
)
# Beside images these are annotations, lists or the archive that the images came in.
_BESIDE_IMAGES = re.compile(
    r"\.(csv|tsv|xlsx?|xml|jsonl|cache|xmp|aae)$|^[^/]*\.(zip|tar|t?gz|np[yz]|pt|pkl|mat|parquet)$"
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval|holdout)(?:ing|id|idation)?(?:set)?(?![a-z])")
_NUMBER = re.compile(r"[0-9a-f]{8}[0-9a-f-]*|\d+")  # or a hash
_SHARD = re.compile(r"(.*?)(\d+)-of-(\d+)")
_PART = re.compile(r"(part|shard|chunk)\D?\d")
_LEAST_DATE, _LEAST_OFFSET = 10_000, 10  # Files may be numbered by their date, or by their first row.
_CIFAR_BATCHES = [f"data_batch_{number}.bin" for number in range(1, 6)]


def open_folder(folder: Path, key: str | None, options: ReadOptions) -> Contents:
    """Open the data set in a folder. Any other file is noted if it is known to hold no points, and else refused."""
    files = _list_files(folder)
    harmless = {name for name in files if _NO_POINTS.search(name)}
    pictures = [name for name in files if images.is_image_file(name) and not _HIDDEN.search(name)]
    parts = [name for name in files if re.fullmatch(r"(?!cache-)[^._/][^/]*\.(parquet|arrow)", name)]
    batches = [name for name in _CIFAR_BATCHES if name in files] or [name for name in files if name == "train.bin"]
    if parts and len(parts) >= len(pictures):
        used = _order_parts(folder, parts)
        contents = arrow.open_files([folder / name for name in used], folder, key, options)
        harmless.update(parts)  # A saved data set lists its shards, and any others are stale.
    elif key is not None:
        raise InputError(f"{folder} holds no named arrays, so it has no {key!r}. Leave the key out.")
    elif batches:
        if batches[0] in _CIFAR_BATCHES and batches != _CIFAR_BATCHES:
            text = f"Of CIFAR-10's five training batches, {folder} has only {list_names(batches)}."
            refuse("missing_parts", f"{text} Copy the others there, or name one file.")
        used, contents = batches, binary.open_cifar([folder / name for name in batches], options)
    elif pictures:
        contents = _open_images(folder, pictures, options)
        used = list(contents.files or ())
        harmless.update(filter(_BESIDE_IMAGES.search, files))
    else:
        raise InputError(_explain_no_data(folder))
    account_for((name for name in files if name in harmless), set(used), "file", folder)
    strays = sorted(set(files) - {*used, *harmless})
    kinds = list_names(sorted({Path(name).suffix or "no suffix" for name in strays}))
    advice = f"Such files ({kinds}) may be points. Save them as the others are, or move them out of the folder."
    account_for(strays, (), "file", folder, advice)
    return contents


def _list_files(folder: Path) -> list[str]:
    """Return the relative path of every file below the folder, in the order of torchvision's ImageFolder."""

    def raise_unless_hidden(error: OSError) -> None:  # `os.walk` would pass over a subfolder that it cannot list.
        if not _HIDDEN.match(Path(error.filename).name):
            raise error

    found = []
    for root, _, names in os.walk(folder, onerror=raise_unless_hidden, followlinks=True):
        below = Path(root).relative_to(folder).parts
        found += [(below[:1], root, name, "/".join([*below, name])) for name in names]
    return [relative for *_, relative in sorted(found)]


def _explain_no_data(folder: Path) -> str:
    entries = sorted(folder.iterdir())
    if keys := [p.name.partition("=")[0] for p in entries if "=" in p.name and any(p.rglob("*.parquet"))]:
        return (
            f"{folder} is a Parquet table partitioned by {keys[0]!r}, a column that is only in the names of its "
            "folders. Load it with pandas or pyarrow, or save it without partitions."
        )
    if splits := [p.name for p in entries if _SPLIT.search(p.name.lower())]:
        return f"{folder} holds the splits {list_names(splits)}. Name one of them."
    found = list_names(p.name for p in entries) or "nothing"
    return (
        f"The folder {folder} holds no images, zarr array, Parquet or CIFAR files. Name a file in it: it has {found}."
    )


def _order_parts(folder: Path, parts: list[str]) -> list[str]:
    """Return the parts of the table in their order, or refuse them if one is missing or they are several splits."""
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():  # as `save_to_disk` writes
        listed = [entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
        if missing := [name for name in listed if name not in parts]:
            raise InputError(f"{folder} lacks {list_names(missing)}, which its state.json lists. Copy it again.")
        return listed
    parts = sorted(parts, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    by_split, series = {}, defaultdict(list)
    for name in parts:
        shard = _SHARD.match(name)  # `datasets` names the shards of each split after it, whatever the split is called.
        by_split[shard[1] if shard else _find_split(name)] = name
        series[_NUMBER.sub("#", name)].append(name)  # The parts of one table differ only in their numbers.
    if len(by_split) > 1:
        _refuse_splits(folder, by_split.values())
    for names in series.values():
        _check_numbering(folder, names)
    if len(series) > 1:
        note(f"The {len(parts):,} files of {folder} are joined into one table: {list_names(parts)}.")
    return parts


def _check_numbering(folder: Path, names: list[str]) -> None:
    """Refuse a series of files that belies its own count, as in 00002-of-00005. Without a count, refuse a gap."""
    shards = defaultdict(list)
    for match in filter(None, map(_SHARD.match, names)):
        shards[match[1]].append((int(match[2]), int(match[3])))
    for found in shards.values():
        total = found[0][1]
        if found not in ([(first + at, total) for at in range(min(total, len(found) + 1))] for first in (0, 1)):
            raise InputError(
                f"{folder} should hold one each of {total:,} shards, but has {len(found):,}: {list_names(names)}. Copy "
                "those that are missing and remove those that are stale, or name one file."
            )
    # The parts are counted by the first number that is not the same in every name.
    fields = [set(field) for field in zip(*map(_NUMBER.findall, names), strict=True)]
    counting = next((field for field in fields if len(field) > 1), fields[0] if fields else set())
    numbers = {int(digits) for digits in counting if digits.isdecimal()}
    first, step = min(numbers, default=0), math.gcd(*numbers)
    if first >= _LEAST_DATE or (step >= _LEAST_OFFSET and len(numbers) > 2):
        return
    if _PART.match(names[0]):  # Such files count from 0 or from 1.
        first = min(first, 1)
    if gaps := sorted(set(range(first, max(numbers, default=0))) - numbers):
        text = f"The numbers of the files in {folder} skip {list_names(map(str, gaps))}."
        refuse("missing_parts", f"{text} Copy the missing parts there, or name one file.")


def _open_images(folder: Path, pictures: list[str], options: ReadOptions) -> Contents:
    in_classes = [name for name in pictures if "/" in name]
    if 0 < 2 * len(in_classes) < len(pictures):
        raise InputError(
            f"{folder} has images both in subfolders, such as {in_classes[0]}, and beside them, such as "
            f"{pictures[0]}. Move them all into class subfolders, or none."
        )
    used = in_classes or pictures
    paths = [str(folder / name) for name in used]
    contents = images.open_image_files(paths, lambda at: Path(paths[at]).open("rb"), options, folder)  # noqa: SIM115
    classes = sorted(p.name for p in folder.iterdir() if p.is_dir() and not _HIDDEN.match(p.name)) if in_classes else []
    if _are_of_splits(used, classes):
        _refuse_splits(folder, {_find_split(name): name for name in used}.values())
    numbers = {name: number for number, name in enumerate(classes)}
    codes = np.array([numbers[name.partition("/")[0]] for name in in_classes])
    return replace(contents, files=used, targets=NamedClasses(codes, classes) if classes else None)


def _find_split(name: str) -> str | None:
    found = _SPLIT.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return found[1] if found else None


def _are_of_splits(pictures: list[str], subfolders: list[str]) -> bool:
    """Whether the images are of several splits, or their subfolders are splits. One class may be called "train" too."""
    n_named = sum(_SPLIT.fullmatch(name.lower()) is not None for name in subfolders)
    found = list(filter(None, map(_find_split, pictures)))
    return n_named > 1 or n_named == len(subfolders) > 0 or (2 * len(found) > len(pictures) and len(set(found)) > 1)


def _refuse_splits(folder: Path, examples: Iterable[str]) -> None:
    refuse(
        "splits_joined",
        f"{folder} seems to hold splits of a data set, such as {list_names(examples)}, which would be measured "
        "as one. Give the file or the folder of one split.",
    )
