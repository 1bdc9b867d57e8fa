"""torch Datasets, DataLoaders and other iterables, frozen to disk in one pass."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from concap_scale.borrowed import seeded
from concap_scale.data.arrays import SlicedArray, is_a, is_array, one_hot_rows, to_numpy
from concap_scale.data.blocks import mapped
from concap_scale.data.container import Contents, ReadOptions, reading
from concap_scale.data.formats.randomness import (
    Trace,
    generators_restored,
    in_a_fixed_order,
    only_shuffles,
    refuse_copies_of_workers,
)
from concap_scale.data.formats.samples import PLAIN, Batch, SampleSplitter, is_image
from concap_scale.data.formats.texts import open_texts
from concap_scale.data.named import from_inputs, spooled
from concap_scale.data.selection import Selection
from concap_scale.data.targets import NamedClasses
from concap_scale.data.tokens import spooled_tokens
from concap_scale.errors import InputError


def is_loader(source: object) -> bool:
    return not isinstance(source, str | bytes) and (isinstance(source, Iterable) or _is_indexed(source))


def holds_samples(items: Sequence[Any]) -> bool:
    """Whether a list holds (x, y) pairs, dicts or images, as opposed to rows of numbers."""
    first = items[0] if items else None
    if isinstance(first, tuple | list) and len(first) >= 2:
        if is_image(first[0]) or isinstance(first[0], Mapping) or np.shape(first[0]) != np.shape(first[1]):
            return True
        are_vectors = isinstance(first, tuple) and np.ndim(first[1]) in (1, 2)
        return are_vectors and all(one_hot_rows(np.atleast_2d(to_numpy(item[1]))).all() for item in items)
    return isinstance(first, Mapping) or is_image(first)


def open_loader(source: Any, options: ReadOptions) -> Contents:
    """Copy the loader's samples to a temporary file, and refuse a loader that would give others the next time.

    Random generators are seeded for the pass, so that the same call freezes the same rows again.
    """
    selection, splitter, names = options.selection, SampleSplitter(options), _class_names(source)
    advice = "Check that a plain loop over it works."
    with reading(f"the {type(source).__name__}", advice), seeded(0), generators_restored(source):
        source, shuffled = in_a_fixed_order(source)
        is_indexed = _is_indexed(source) and not (isinstance(source, list | tuple) and splitter.is_batch(source[0]))
        indices = selection.indices(len(source)) if is_indexed else None
        trace = Trace()
        batches = trace.recording(_batches(source, indices, splitter))
        contents = _freeze(batches, None if is_indexed else selection.limit, splitter, options)
        n_rows = len(source) if is_indexed else contents.data.shape[0]
        is_cut = not is_indexed and n_rows == selection.limit
        if isinstance(source, Iterator):
            trace.refuse_drawn_numbers()
        elif not isinstance(source, list | tuple):
            with seeded(1):
                again = _batches(source, indices, SampleSplitter(options))
                shuffled |= only_shuffles(trace.hashes, again, is_cut=is_cut)
    refuse_copies_of_workers(source, trace.hashes)
    splitter.account_for_entries()
    targets = contents.targets
    if names and targets is not None and targets.dtype.kind in "iu":
        contents = replace(contents, targets=NamedClasses(targets.read(0, targets.shape[0]), names, stored=True))
    if is_cut:
        indices = np.arange(n_rows, dtype=np.int64)
    may_be_batches = not is_indexed and targets is None and not _is_torch(source, "DataLoader")
    return replace(
        contents,
        indices=indices,
        n_source_rows=None if is_cut else n_rows,
        shuffled=shuffled,
        may_be_batches=may_be_batches,
    )


def _freeze(batches: Iterable[Batch], limit: int | None, splitter: SampleSplitter, options: ReadOptions) -> Contents:
    classes, batches = [], iter(batches)
    first = list(itertools.islice(batches, 1))
    lone = first[0][0].get(PLAIN) if first else None
    encoder = options.encoder_of("text") if lone is not None and lone.dtype.kind in "UO" and lone.ndim == 1 else None

    def inputs() -> Iterator[dict[str, np.ndarray]]:
        n_rows = 0
        for arrays, y in itertools.chain(first, batches):
            room = limit and limit - n_rows
            for x in arrays.values():
                if x.dtype.kind not in "biuf" and not options.classes and not encoder:
                    wanted = (
                        "a text, (text, label) or ((text, text), label)" if options.encoder_of("text") else "numbers"
                    )
                    raise InputError(f"Sample {n_rows:,} holds values of type {x.dtype}. Have it yield {wanted}.")
            yield {name: x[:room] for name, x in arrays.items()}
            if y is not None:
                classes.append(y[:room].copy())
            n_rows += len(x[:room])
            if n_rows == limit:
                break

    if encoder:
        kept = list(inputs())
        columns = [[text for arrays in kept for text in arrays[name].tolist()] for name in kept[0]]
        options = replace(options, selection=Selection())  # The loader's selection has been made already.
        contents = open_texts(lambda: columns, len(columns[0]), encoder, options, "the samples")
    else:
        if first and "input_ids" in first[0][0]:
            kept = [{name: rows.copy() for name, rows in arrays.items()} for arrays in inputs()]
            spools = spooled_tokens(lambda: kept, options)
        else:
            spools = spooled(inputs(), options)
        spools |= {name: mapped(spools[name], lambda rows: rows[:, :1]) for name, grey in splitter.grey.items() if grey}
        if PLAIN in spools:
            contents = Contents(spools[PLAIN])
        else:
            contents = from_inputs(spools, None, options, "the samples", encoded=splitter.encoded)
    if classes and sum(map(len, classes)) != contents.data.shape[0]:
        raise InputError("Only some samples come with a target. Yield one for all of them, or for none.")
    targets = SlicedArray(np.concatenate(classes)) if classes else None
    return replace(contents, targets=targets, has_columns=splitter.saw_mapping)


def _batches(source: Any, indices: np.ndarray | None, splitter: SampleSplitter) -> Iterator[Batch]:
    """Yield the samples at `indices`, or without those all that the source gives."""
    if indices is not None:
        yield from (splitter.split(source[int(i)], batched=False) for i in indices)
        return
    batched = True if _is_torch(source, "DataLoader") and source.batch_sampler is not None else None
    collated = batched and source.collate_fn is sys.modules["torch.utils.data"].default_collate
    for item in source:
        if batched is None:
            batched = splitter.is_batch(item, unless_one_hot=_is_torch(source, "IterableDataset"))
        if collated and isinstance(item, Mapping):
            item = {key: _restacked(value) for key, value in item.items()}
        yield splitter.split(item, batched=batched)


def _restacked(value: object) -> object:
    """torch collates samples that are lists of L numbers into a list of L batches. This gives them as (batch, L)."""
    if isinstance(value, list) and value:
        parts = list(map(_restacked, value))
        shapes = {tuple(part.shape) if is_array(part) else None for part in parts}
        if len(shapes) == 1 and None not in shapes:
            return np.stack(list(map(to_numpy, parts)), axis=1)
    return value


def _is_indexed(source: object) -> bool:
    sized = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return sized and not _is_torch(source, "IterableDataset")


def _is_torch(value: object, name: str) -> bool:
    return is_a(value, "torch.utils.data", name)


def _class_names(source: object) -> list[str]:
    """The names of the class numbers, from a torchvision data set or a stream of `datasets`, within any wrappers."""
    while _is_torch(source, "DataLoader") or _is_torch(source, "Subset"):
        source = source.dataset  # type: ignore[attr-defined]
    if is_a(source, "datasets", "IterableDataset"):
        label = (source.features or {}).get("label")  # type: ignore[attr-defined]
        return list(getattr(label, "names", ()))
    numbers = getattr(source, "class_to_idx", {})
    is_whole = isinstance(numbers, dict) and set(numbers.values()) == set(range(len(numbers)))
    return (
        sorted(numbers, key=numbers.__getitem__) if is_whole and not getattr(source, "target_transform", None) else []
    )
