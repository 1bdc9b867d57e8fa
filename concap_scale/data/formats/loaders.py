"""Splitting what a loader yields into the model's inputs and the targets."""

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
from concap_scale.data.arrays import SlicedArray, is_a, is_array, is_pair, one_hot_rows, to_numpy
from concap_scale.data.blocks import mapped
from concap_scale.data.columns import ID_NAMES, split_columns, text_columns
from concap_scale.data.contents import Contents, ReadOptions, Selection, account, reading
from concap_scale.data.formats.images import as_rgb, has_colour, pixels
from concap_scale.data.named import TARGET_KEYS, from_inputs, spooled
from concap_scale.data.targets import NamedClasses
from concap_scale.data.tokens import holds_texts, open_texts, spooled_tokens
from concap_scale.errors import InputError
from concap_scale.remarks import is_accepted, refuse

Batch = tuple[dict[str, np.ndarray], np.ndarray | None]  # rows of each input, and their targets

PLAIN = ""  # the name of a lone input, which the model takes by position
_SECOND = "second"  # the name of the second text of a pair
_IMAGE_KEYS = ("image", "images", "img")
_INPUT_KEYS = ("x", "input", "inputs", *_IMAGE_KEYS, "pixel_values", "input_ids", "data", "features")


Roles = tuple[dict[str, Hashable], Hashable]  # a sample's key for each input, and that of its target or None


def is_image(value: object) -> bool:
    return is_a(value, "PIL.Image", "Image")


class SampleSplitter:
    """Splits the samples or batches of one loader, and remembers what it met among them."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._roles: dict[tuple[Hashable, ...], Roles] = {}
        self._left_out: dict[str, None] = {}
        self.grey: dict[str, bool] = {}  # for each input of images, which are given as RGB, whether all were grey
        self.encoded = False

    @property
    def saw_mapping(self) -> bool:
        return bool(self._roles)

    def is_batch(self, item: object, *, unless_one_hot: bool = False) -> bool:
        """Whether the item is a pair with the same first axis. A sample with a one-hot target may be one by chance."""
        inputs, y = self._parts(item)
        if not is_pair((next(iter(inputs.values())), y)):
            return False
        return not (unless_one_hot and y.ndim == 1 and len(y) > 2 and one_hot_rows(to_numpy(y)[None])[0])

    def split(self, item: object, *, batched: bool) -> Batch:
        """An item's rows and their targets. A target that is not a class, such as a mask or a box, is left out."""
        inputs, y = self._parts(item, batched=batched)
        arrays: dict[str, np.ndarray] = {}
        encoder = self._options.encoder_of("image")
        for name, x in inputs.items():
            if is_image(x) and encoder is not None:
                arrays |= encoder.encode_images([as_rgb(x)])
                self.encoded = True
            elif is_image(x):
                arrays[name] = pixels(x, colour=True)[None]
                self.grey[name] = self.grey.get(name, not self._options.rgb) and not has_colour(x)
            else:
                arrays[name] = to_numpy(x) if batched else to_numpy(x)[None]
        if y is None:
            return arrays, None
        if not isinstance(y, Mapping) and not is_image(y):
            classes = to_numpy(y) if batched else to_numpy(y)[None]
            if classes.ndim in (1, 2) and len(classes) == len(next(iter(arrays.values()))):
                return arrays, classes
        self._left_out["the target, which is no class"] = None
        return arrays, None

    def account_for_entries(self) -> None:
        account(self._left_out, (), "item", "each sample")

    def _parts(self, item: Any, *, batched: bool = False) -> tuple[dict[str, Any], Any]:
        x, y = item, None
        takes_text = self._options.encoder_of("text") is not None
        labelled_text = takes_text and not batched and holds_texts(item) and len(item) == 2
        if isinstance(item, tuple | list) and item and (labelled_text or not np.isscalar(item[0])):
            x, y = item[0], item[1] if len(item) > 1 else None
            self._left_out |= {f"number {at} (counting from 0)": None for at in range(2, len(item))}
        if takes_text and isinstance(x, tuple | list) and len(x) == 2 and holds_texts(x[0] if batched else x):
            return {PLAIN: x[0], _SECOND: x[1]}, y
        if not isinstance(x, Mapping):
            return {PLAIN: x}, y
        keys = tuple(x)
        if keys not in self._roles:
            inputs, label = self._roles[keys] = self._find_roles(x)
            self._left_out |= {str(key): None for key in keys if key not in (*inputs.values(), label)}
        inputs, label = self._roles[keys]
        return {name: x[key] for name, key in inputs.items()}, y if label is None else x[label]

    def _find_roles(self, sample: Mapping[Hashable, object]) -> Roles:
        keys, input_key = {str(key): key for key in sample}, self._options.input_key
        names, label = split_columns(list(keys), self._options, "the samples", TARGET_KEYS)
        target = None if label is None else keys[label]
        names = [name for name in names if name not in TARGET_KEYS or name == input_key]
        if self._options.encoder_of("text"):
            texts = [name for name in names if isinstance(sample[keys[name]], str) or holds_texts(sample[keys[name]])]
            if columns := text_columns(list(keys), texts, self._options, "the samples"):
                return {name: keys[column] for name, column in zip((PLAIN, _SECOND), columns, strict=False)}, target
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
        return {PLAIN if lone else name: keys[name] for name in inputs}, target


def _is_numeric(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Number) or is_array(value) or is_image(value)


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


_N_COMPARED = 64  # rows; a change to one row in ten then goes unseen about once in a thousand times


def _refuse(cause: str) -> None:
    refuse("random_loader", f"{cause} Give the data set itself, without augmentation and without a sampler.")


def in_a_fixed_order(source: Any) -> tuple[Any, bool]:
    """Return a DataLoader that gives each of the source's rows once, in the data set's order if it shuffles.

    With it comes whether the source shuffles. Any other source comes back as it is.
    """
    library: Any = sys.modules.get("torch.utils.data")
    if hasattr(source, "_index_sampler") and isinstance(source, Iterator):
        _check_iterator_of_a_loader(source, library)
    if not is_a(source, "torch.utils.data", "DataLoader") or source.batch_sampler is None:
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

    def one_pass() -> list[Any]:
        rows = sampler if is_usual else itertools.chain.from_iterable(sampler)
        return [row.item() if hasattr(row, "item") else row for row in itertools.islice(rows, len(source.dataset) + 1)]

    with generators_restored(source):
        first = one_pass()
        with seeded(1):
            second = one_pass()
    shuffles = first != second or (getattr(sampler, "shuffle", False) is True)
    if getattr(sampler, "num_replicas", 1) > 1:
        _refuse(f"The loader's sampler gives one rank's share of the data, of {sampler.num_replicas}.")
    elif set(first) != set(second) or len(set(first)) < len(first):
        _refuse("The loader's sampler draws its rows at random, or gives some of them twice.")
    elif can_be_remade and (shuffles or (is_usual and source.batch_sampler.drop_last)):
        size = source.batch_sampler.batch_size if is_usual else len(next(iter(sampler)))
        source = library.DataLoader(source.dataset, size, sampler=sorted(first) if shuffles else first, **settings)
    elif source.drop_last and len(first) % source.batch_size:
        refuse("left_out", "The loader leaves out its last batch. Give it drop_last=False.")
    return source, shuffles


def _check_iterator_of_a_loader(source: Any, library: Any) -> None:
    """Refuse `iter(loader)` unless it reads every row in order, since it cannot be read twice or made anew."""
    sampler = getattr(source._index_sampler, "sampler", source._index_sampler)
    is_plain = type(sampler) is library.SequentialSampler or not hasattr(sampler, "__len__")
    if not is_plain or getattr(source._index_sampler, "drop_last", False):
        refuse(
            "random_loader", "The data is an iterator of a loader with a sampler or drop_last. Give the loader itself."
        )


def _hashes(batch: Batch) -> list[int]:
    """Return a hash of each row's inputs."""
    columns = [[repr(row).encode() if x.dtype.kind in "OU" else row.tobytes() for row in x] for x in batch[0].values()]
    return [xxhash.xxh3_64_intdigest(b"".join(parts)) for parts in zip(*columns, strict=False)]


def _random_state() -> bytes:
    torch = sys.modules.get("torch")
    of_torch = b"" if torch is None else torch.get_rng_state().numpy().tobytes()
    return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))  # noqa: NPY002


class Trace:
    """What a pass over a loader leaves, to judge its randomness by: a hash of each row."""

    def __init__(self) -> None:
        self.hashes: list[int] = []
        self._states: list[int] = []  # of the global generators, after each of the first batches

    def recording(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if len(self._states) < _N_COMPARED:
                self._states.append(hash(_random_state()))
            self.hashes += _hashes(batch)
            yield batch

    def refuse_drawn_numbers(self) -> None:
        """Refuse a pass that used the global generators. That is the only sign in a stream that is read just once."""
        # A loader draws numbers as it starts, and augmentation goes on drawing them.
        if len(set(self._states)) > max(2, len(self._states) / 2):
            _refuse("The data draws random numbers as it goes, as augmentation does.")


def only_shuffles(first: list[int], again: Iterable[Batch], *, is_cut: bool) -> bool:
    """Whether a second pass gives the rows of the `first` in another order. Refuses one that gives other rows.

    A pass that begins alike is not read to its end. `is_cut` says that --limit ended the first.
    """
    rows = itertools.chain.from_iterable(map(_hashes, again))
    second = list(itertools.islice(rows, min(len(first), _N_COMPARED)))
    if second == first[: len(second)]:
        return False
    if is_cut:
        _refuse("The data gives other rows each time that it is read, so --limit would take a random part of it.")
    elif Counter(first) != Counter([*second, *itertools.islice(rows, len(first))]):
        _refuse("The data gives other values each time that it is read, as under random augmentation.")
    else:
        return True
    return False


def refuse_copies_of_workers(source: Any, hashes: list[int]) -> None:
    """Refuse a stream that each worker of a DataLoader reads whole, so that every row comes once for each."""
    has_workers = is_a(source, "torch.utils.data", "DataLoader") and source.num_workers > 1
    if has_workers and is_a(source.dataset, "torch.utils.data", "IterableDataset"):
        counts = Counter(hashes).values()
        if all(count % source.num_workers == 0 for count in counts):
            _refuse(f"Each of the loader's {source.num_workers} workers gives the whole stream.")


@contextmanager
def generators_restored(source: object) -> Iterator[None]:
    """Put back the state of a loader's own generators, so that its next epoch is the one that it would have been."""
    with ExitStack() as restore:
        for owner in (source, getattr(source, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if generator is not None and hasattr(generator, "get_state"):
                restore.callback(generator.set_state, generator.get_state())
        yield
