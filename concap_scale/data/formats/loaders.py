"""Copies torch Datasets, DataLoaders and other iterables to disk in one pass.

A loader that only shuffles is read in a fixed order. One that gives other rows each time is refused.
"""

import itertools
import pickle
import random
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import xxhash

from concap_scale.borrowed import seeded
from concap_scale.data.arrays import SlicedArray, are_one_hot, is_a, is_array, is_pair, to_numpy
from concap_scale.data.blocks import map_rows
from concap_scale.data.columns import ID_NAMES, find_text_columns, split_columns
from concap_scale.data.contents import Contents, ReadOptions, Selection, account_for, reading
from concap_scale.data.formats.images import has_colour, read_pixels, to_rgb
from concap_scale.data.named import TARGET_KEYS, make_contents, spool_blocks
from concap_scale.data.targets import NamedClasses
from concap_scale.data.tokens import holds_texts, open_texts, spool_tokens
from concap_scale.errors import InputError
from concap_scale.remarks import is_accepted, refuse

Batch = tuple[dict[str, np.ndarray], np.ndarray | None]  # rows of each input, and their targets
Roles = tuple[dict[str, Hashable], Hashable]  # a sample's key for each input, and that of its target or None

_PLAIN = ""  # the name of a lone input, which the model takes by position
_SECOND = "second"  # the name of the second text of a pair
_IMAGE_KEYS = ("image", "images", "img")
_INPUT_KEYS = ("x", "input", "inputs", *_IMAGE_KEYS, "pixel_values", "input_ids", "data", "features")
_N_COMPARED = 64  # rows; a change to one row in ten then goes unseen about once in a thousand times


def _is_image(value: object) -> bool:
    return is_a(value, "PIL.Image", "Image")


class SampleSplitter:
    """Splits the samples or batches of one loader, and remembers what it met among them."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.roles: dict[tuple[Hashable, ...], Roles] = {}  # by the keys of each kind of dict that was met
        self.left_out: dict[str, None] = {}
        self.grey: dict[str, bool] = {}  # for each input of images, which are given as RGB, whether all were grey
        self.encoded = False

    def is_batch(self, item: object, *, unless_one_hot: bool = False) -> bool:
        """Whether the item is a pair with the same first axis. A sample with a one-hot target may be one by chance."""
        inputs, y = self._unpack(item)
        if not is_pair((next(iter(inputs.values())), y)):
            return False
        return not (unless_one_hot and y.ndim == 1 and len(y) > 2 and are_one_hot(to_numpy(y)[None])[0])

    def split(self, item: object, *, batched: bool) -> Batch:
        """Return an item's rows and their targets. A target that is no class, such as a mask or a box, is left out."""
        inputs, y = self._unpack(item, batched=batched)
        arrays: dict[str, np.ndarray] = {}
        processor = self._options.image_processor
        for name, x in inputs.items():
            if _is_image(x) and processor is not None:
                arrays |= processor.encode_images([to_rgb(x)])
                self.encoded = True
            elif _is_image(x):
                arrays[name] = read_pixels(x, colour=True)[None]
                self.grey[name] = self.grey.get(name, not self._options.rgb) and not has_colour(x)
            else:
                arrays[name] = to_numpy(x) if batched else to_numpy(x)[None]
        if y is None:
            return arrays, None
        if not isinstance(y, Mapping) and not _is_image(y):
            classes = to_numpy(y) if batched else to_numpy(y)[None]
            if classes.ndim in (1, 2) and len(classes) == len(next(iter(arrays.values()))):
                return arrays, classes
        self.left_out["the target, which is no class"] = None
        return arrays, None

    def _unpack(self, item: Any, *, batched: bool = False) -> tuple[dict[str, Any], Any]:
        """Return an item's inputs by name and its target, as they are."""
        x, y = item, None
        takes_text = self._options.tokenizer is not None
        labelled_text = takes_text and not batched and holds_texts(item) and len(item) == 2
        if isinstance(item, tuple | list) and item and (labelled_text or not np.isscalar(item[0])):
            x, y = item[0], item[1] if len(item) > 1 else None
            self.left_out |= {f"number {at} (counting from 0)": None for at in range(2, len(item))}
        if takes_text and isinstance(x, tuple | list) and len(x) == 2 and holds_texts(x[0] if batched else x):
            return {_PLAIN: x[0], _SECOND: x[1]}, y
        if not isinstance(x, Mapping):
            return {_PLAIN: x}, y
        keys = tuple(x)
        if keys not in self.roles:
            inputs, label = self.roles[keys] = self._find_roles(x)
            self.left_out |= {str(key): None for key in keys if key not in (*inputs.values(), label)}
        inputs, label = self.roles[keys]
        return {name: x[key] for name, key in inputs.items()}, y if label is None else x[label]

    def _find_roles(self, sample: Mapping[Hashable, object]) -> Roles:
        keys, input_key = {str(key): key for key in sample}, self._options.input_key
        names, label = split_columns(list(keys), self._options, "the samples", TARGET_KEYS)
        target = None if label is None else keys[label]
        names = [name for name in names if name not in TARGET_KEYS or name == input_key]
        if self._options.tokenizer:
            texts = [name for name in names if isinstance(sample[keys[name]], str) or holds_texts(sample[keys[name]])]
            if columns := find_text_columns(list(keys), texts, self._options, "the samples"):
                return {name: keys[column] for name, column in zip((_PLAIN, _SECOND), columns, strict=False)}, target
        known = [name for name in names if name in (*_INPUT_KEYS, input_key)]
        others = [n for n in names if n not in known and n.lower() not in ID_NAMES and _is_numeric(sample[keys[n]])]
        # Beside an image, a mask is more often a segmentation to be predicted than an input.
        masked = any("mask" in name.lower() or name.endswith("_ids") for name in others)
        if len(known) == 1 and others and input_key is None and (known[0] in _IMAGE_KEYS or not masked):
            model = self._options.model()
            others = [name for name in others if name in model.keywords or model.takes_any_keyword]
        inputs = known + others or names
        if not inputs:
            raise InputError(f"A sample is a dict with the keys {list(sample)}, and none is an input. Add one.")
        lone = len(inputs) == 1 and input_key is None
        return {_PLAIN if lone else name: keys[name] for name in inputs}, target


def _is_numeric(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Number) or is_array(value) or _is_image(value)


def is_loader(source: object) -> bool:
    return not isinstance(source, str | bytes) and (isinstance(source, Iterable) or _is_indexed(source))


def holds_samples(items: Sequence[Any]) -> bool:
    """Whether a list holds (x, y) pairs, dicts or images, as opposed to rows of numbers."""
    first = items[0] if items else None
    if isinstance(first, tuple | list) and len(first) >= 2:
        if _is_image(first[0]) or isinstance(first[0], Mapping) or np.shape(first[0]) != np.shape(first[1]):
            return True
        are_vectors = isinstance(first, tuple) and np.ndim(first[1]) in (1, 2)
        return are_vectors and all(are_one_hot(np.atleast_2d(to_numpy(item[1]))).all() for item in items)
    return isinstance(first, Mapping) or _is_image(first)


def open_loader(source: Any, options: ReadOptions) -> Contents:
    """Copy the loader's samples to a temporary file, and refuse a loader that would give others the next time.

    Random generators are seeded for the pass, so that the same call copies the same rows again.
    """
    selection, splitter, names = options.selection, SampleSplitter(options), _find_class_names(source)
    hashes: list[int] = []  # of each row
    states: list[int] = []  # of the global generators, after each of the first batches

    def record(batch: Batch) -> Batch:
        hashes.extend(_hash_rows(batch))
        if len(states) < _N_COMPARED:
            states.append(_hash_generators())
        return batch

    advice = "Check that a plain loop over it works."
    with reading(f"the {type(source).__name__}", advice), seeded(0), _restoring_own_generators(source):
        source, shuffled = _fix_order(source)
        is_indexed = _is_indexed(source) and not (isinstance(source, list | tuple) and splitter.is_batch(source[0]))
        indices = selection.indices(len(source)) if is_indexed else None
        batches = map(record, _read_batches(source, indices, splitter))
        contents = _copy_batches(batches, None if is_indexed else selection.limit, splitter, options)
        n_rows = len(source) if is_indexed else contents.data.shape[0]
        is_cut = not is_indexed and n_rows == selection.limit
        if isinstance(source, Iterator):
            # It cannot be read again, so its draws are the only sign. Any loader draws as it starts, but then stops.
            if len(set(states)) > max(2, len(states) / 2):
                _refuse_randomness("The data draws random numbers as it goes, as augmentation does.")
        elif not isinstance(source, list | tuple):
            with seeded(1):
                again = _read_batches(source, indices, SampleSplitter(options))
                shuffled |= _only_shuffles(hashes, again, is_cut=is_cut)
    _refuse_copies_of_workers(source, hashes)
    account_for(splitter.left_out, (), "item", "each sample")
    targets = contents.targets
    if names and targets is not None and targets.dtype.kind in "iu":
        targets = NamedClasses(targets.read(0, targets.shape[0]), names, stored=True)
    return replace(
        contents,
        targets=targets,
        indices=np.arange(n_rows, dtype=np.int64) if is_cut else indices,
        n_source_rows=None if is_cut else n_rows,
        shuffled=shuffled,
        may_be_batches=not is_indexed and targets is None and not _is_torch(source, "DataLoader"),
    )


def _copy_batches(
    batches: Iterator[Batch], limit: int | None, splitter: SampleSplitter, options: ReadOptions
) -> Contents:
    """Copy up to `limit` rows to temporary files. The first batch shows whether they are texts, tokens or numbers."""
    first = list(itertools.islice(batches, 1))
    first_inputs = first[0][0] if first else {}
    lone = first_inputs.get(_PLAIN)
    are_texts = lone is not None and lone.dtype.kind in "UO" and lone.ndim == 1 and options.tokenizer
    classes = []

    def read_inputs() -> Iterator[dict[str, np.ndarray]]:
        n_rows = 0
        for arrays, y in itertools.chain(first, batches):
            room = None if limit is None else limit - n_rows
            for x in arrays.values():
                if x.dtype.kind not in "biuf" and not options.for_targets and not are_texts:
                    wanted = "a text, (text, label) or ((text, text), label)" if options.tokenizer else "numbers"
                    raise InputError(f"Sample {n_rows:,} holds values of type {x.dtype}. Have it yield {wanted}.")
            yield {name: x[:room] for name, x in arrays.items()}
            if y is not None:
                classes.append(y[:room].copy())
            n_rows += len(x[:room])
            if n_rows == limit:
                break

    if are_texts:
        kept = list(read_inputs())
        columns = [[text for arrays in kept for text in arrays[name].tolist()] for name in first_inputs]
        options = replace(options, selection=Selection())  # The loader's selection has been made already.
        contents = open_texts(lambda: columns, len(columns[0]), options, "the samples")
    else:
        if "input_ids" in first_inputs:
            kept = [{name: rows.copy() for name, rows in arrays.items()} for arrays in read_inputs()]
            spools = spool_tokens(lambda: kept, options)
        else:
            spools = spool_blocks(read_inputs(), options)
        for name, is_grey in splitter.grey.items():
            if is_grey:
                spools[name] = map_rows(spools[name], lambda rows: rows[:, :1])
        if _PLAIN in spools:
            contents = Contents(spools[_PLAIN])
        else:
            contents = make_contents(spools, options, "the samples", encoded=splitter.encoded)
    if classes and sum(map(len, classes)) != contents.data.shape[0]:
        raise InputError("Only some samples come with a target. Yield one for all of them, or for none.")
    targets = SlicedArray(np.concatenate(classes)) if classes else None
    return replace(contents, targets=targets, has_columns=bool(splitter.roles))


def _read_batches(source: Any, indices: np.ndarray | None, splitter: SampleSplitter) -> Iterator[Batch]:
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
            item = {key: _restack_lists(value) for key, value in item.items()}
        yield splitter.split(item, batched=batched)


def _restack_lists(value: object) -> object:
    """Return as (batch, L) what torch makes of samples that are lists of L numbers: a list of L batches."""
    if isinstance(value, list) and value:
        parts = list(map(_restack_lists, value))
        shapes = {tuple(part.shape) if is_array(part) else None for part in parts}
        if len(shapes) == 1 and None not in shapes:
            return np.stack(list(map(to_numpy, parts)), axis=1)
    return value


def _is_indexed(source: object) -> bool:
    sized = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return sized and not _is_torch(source, "IterableDataset")


def _is_torch(value: object, name: str) -> bool:
    return is_a(value, "torch.utils.data", name)


def _find_class_names(source: Any) -> list[str]:
    """Return the names of the classes of a torchvision data set or a stream of `datasets`, within any wrappers."""
    while _is_torch(source, "DataLoader") or _is_torch(source, "Subset"):
        source = source.dataset
    if is_a(source, "datasets", "IterableDataset"):
        return list(getattr((source.features or {}).get("label"), "names", ()))
    numbers = getattr(source, "class_to_idx", {})
    if not isinstance(numbers, dict) or getattr(source, "target_transform", None):
        return []
    return sorted(numbers, key=numbers.__getitem__) if set(numbers.values()) == set(range(len(numbers))) else []


def _refuse_randomness(cause: str) -> None:
    refuse("random_loader", f"{cause} Give the data set itself, without augmentation and without a sampler.")


def _fix_order(source: Any) -> tuple[Any, bool]:
    """Return a DataLoader that gives each of the source's rows once, in the data set's order if it shuffles.

    With it comes whether the source shuffles. Any other source comes back as it is.
    """
    library: Any = sys.modules.get("torch.utils.data")
    batching = getattr(source, "_index_sampler", None)
    if batching is not None and isinstance(source, Iterator):
        # This is `iter(loader)`, which cannot be read twice or made anew, so it must give every row in order.
        sampler = getattr(batching, "sampler", batching)
        is_plain = type(sampler) is library.SequentialSampler or not hasattr(sampler, "__len__")
        if not is_plain or getattr(batching, "drop_last", False):
            text = "The data is an iterator of a loader with a sampler or drop_last. Give the loader itself."
            refuse("random_loader", text)
    if not _is_torch(source, "DataLoader") or source.batch_sampler is None:
        return source, False
    settings = {name: getattr(source, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
    can_be_remade = type(source).__iter__ is library.DataLoader.__iter__ and not is_accepted("random_loader")
    if isinstance(source.dataset, library.IterableDataset):
        is_remade = can_be_remade and source.drop_last
        return library.DataLoader(source.dataset, source.batch_size, **settings) if is_remade else source, False
    is_usual = type(source.batch_sampler) is library.BatchSampler
    sampler = source.batch_sampler.sampler if is_usual else source.batch_sampler
    if isinstance(sampler, Iterator):  # Looking at the order would use the sampler up.
        return source, False

    def list_rows() -> list[Any]:
        rows = sampler if is_usual else itertools.chain.from_iterable(sampler)
        return [row.item() if hasattr(row, "item") else row for row in itertools.islice(rows, len(source.dataset) + 1)]

    with _restoring_own_generators(source):
        first = list_rows()
        with seeded(1):
            second = list_rows()
    shuffles = first != second or (getattr(sampler, "shuffle", False) is True)
    if getattr(sampler, "num_replicas", 1) > 1:
        _refuse_randomness(f"The loader's sampler gives one rank's share of the data, of {sampler.num_replicas}.")
    elif set(first) != set(second) or len(set(first)) < len(first):
        _refuse_randomness("The loader's sampler draws its rows at random, or gives some of them twice.")
    elif can_be_remade and (shuffles or (is_usual and source.batch_sampler.drop_last)):
        size = source.batch_sampler.batch_size if is_usual else len(next(iter(sampler)))
        source = library.DataLoader(source.dataset, size, sampler=sorted(first) if shuffles else first, **settings)
    elif source.drop_last and len(first) % source.batch_size:
        refuse("left_out", "The loader leaves out its last batch. Give it drop_last=False.")
    return source, shuffles


def _hash_rows(batch: Batch) -> list[int]:
    """Return a hash of each row's inputs."""
    columns = [[repr(row).encode() if x.dtype.kind in "OU" else row.tobytes() for row in x] for x in batch[0].values()]
    return [xxhash.xxh3_64_intdigest(b"".join(parts)) for parts in zip(*columns, strict=False)]


def _hash_generators() -> int:
    """Return a hash of the states of the global generators."""
    torch = sys.modules.get("torch")
    of_torch = b"" if torch is None else torch.get_rng_state().numpy().tobytes()
    return hash(pickle.dumps((random.getstate(), np.random.get_state(), of_torch)))  # noqa: NPY002


def _only_shuffles(first: list[int], again: Iterable[Batch], *, is_cut: bool) -> bool:
    """Whether a second pass gives the rows of the `first` in another order. Refuse one that gives other rows.

    A pass that begins alike is not read to its end. `is_cut` says that --limit ended the first.
    """
    rows = itertools.chain.from_iterable(map(_hash_rows, again))
    second = list(itertools.islice(rows, min(len(first), _N_COMPARED)))
    if second == first[: len(second)]:
        return False
    if is_cut:
        _refuse_randomness(
            "The data gives other rows each time that it is read, so --limit would take a random part of it."
        )
    elif Counter(first) != Counter([*second, *itertools.islice(rows, len(first))]):
        _refuse_randomness("The data gives other values each time that it is read, as under random augmentation.")
    else:
        return True
    return False


def _refuse_copies_of_workers(source: Any, hashes: list[int]) -> None:
    """Refuse a stream that each worker of a DataLoader reads whole, so that every row comes once for each."""
    is_stream = _is_torch(source, "DataLoader") and _is_torch(source.dataset, "IterableDataset")
    if is_stream and source.num_workers > 1 and all(n % source.num_workers == 0 for n in Counter(hashes).values()):
        _refuse_randomness(f"Each of the loader's {source.num_workers} workers gives the whole stream.")


@contextmanager
def _restoring_own_generators(source: object) -> Iterator[None]:
    """Put back the state of a loader's own generators, so that its next epoch is the one that it would have been."""
    with ExitStack() as restore:
        for owner in (source, getattr(source, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if generator is not None and hasattr(generator, "get_state"):
                restore.callback(generator.set_state, generator.get_state())
        yield
