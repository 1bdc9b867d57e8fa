"""torch Datasets, DataLoaders and other iterables, frozen to disk in one pass."""

import itertools
import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from random import getstate
from typing import Any

import numpy as np

from concap_scale.data.arrays import SlicedArray, is_pair, to_numpy
from concap_scale.data.container import Contents, ReadOptions
from concap_scale.data.formats.images import pixels
from concap_scale.data.formats.raw import Spool
from concap_scale.errors import ConcapError, ConcapWarning, InputError
from concap_scale.factories import seeded

_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "img", "pixel_values", "input_ids", "data", "features")
_TARGET_KEYS = ("y", "label", "labels", "target", "targets")
_N_COMPARED = 16  # a flip with probability 1/2 then goes unseen once in 65,536 times


def is_loader(source: object) -> bool:
    return not isinstance(source, str | bytes) and (isinstance(source, Iterable) or _is_indexed(source))


def holds_samples(items: Sequence[Any]) -> bool:
    """Whether a list holds (x, y) pairs, dicts or images, as opposed to rows of numbers."""
    first = items[0] if items else None
    if isinstance(first, tuple | list) and len(first) >= 2:
        return _is_image(first[0]) or np.shape(first[0]) != np.shape(first[1])
    return isinstance(first, Mapping) or _is_image(first)


def open_loader(source: Any, options: ReadOptions) -> Contents:
    """Copy the loader's samples to a temporary file in one pass.

    Random generators are seeded for the pass, so that the same call freezes the same rows again.
    """
    selection = options.selection
    with _users_code(source):
        shuffled, random = _shuffles(source), _augments(source)
        batch_list = isinstance(source, list | tuple) and is_pair(_parts(source[0]))
        if _is_indexed(source) and not batch_list:
            n_rows: int | None = len(source)
            indices = selection.indices(len(source))
            items = (_split(source[int(i)], batched=False) for i in indices)
            spool, targets = _freeze(items, None, options)
        else:
            indices, before = None, _random_state(source)
            spool, targets = _freeze(_batches(source), selection.limit, options)
            random |= _random_state(source) != before
            n_rows = None if spool.n_rows == selection.limit else spool.n_rows
    if indices is None and n_rows is None:
        indices = np.arange(spool.n_rows, dtype=np.int64)
    faults = ["shuffles"] * shuffled + ["draws random numbers, as augmentation does"] * random
    if faults:
        _warn(
            f"The data {' and '.join(faults)}. One seeded pass over it is frozen and measured; "
            "turn shuffling and augmentation off to measure the data set itself."
        )
    drops = _is_torch(source, "DataLoader") and source.drop_last and _is_indexed(source.dataset)
    if drops and n_rows is not None and n_rows < len(source.dataset):
        _warn(f"The loader has drop_last=True and gave {n_rows:,} of its {len(source.dataset):,} samples.")
    return Contents(spool.finish(), targets, indices, n_rows, shuffled)


def _freeze(
    batches: Iterable[tuple[np.ndarray, np.ndarray | None]], limit: int | None, options: ReadOptions
) -> tuple[Spool, SlicedArray | None]:
    spool, targets = Spool(options.stack), []
    for x, y in batches:
        x = x[: limit and limit - spool.n_rows]
        if x.dtype.kind not in "biuf" and not options.classes:
            raise InputError(f"Sample {spool.n_rows:,} holds values of type {x.dtype}. Have it yield numbers.")
        if spool.n_rows and (x.shape[1:] != spool.row_shape or not np.can_cast(x.dtype, spool.dtype)):
            raise InputError(
                f"Sample {spool.n_rows:,} is {x.dtype} of shape {x.shape[1:]}, but those before it are "
                f"{spool.dtype} of shape {spool.row_shape}. Resize, pad or cast them alike. Only a DataLoader's "
                "items and (x, y) pairs of equal length count as batches."
            )
        spool.append(x.astype(spool.dtype, copy=False) if spool.n_rows else x)
        if y is not None:
            targets.append(y[: len(x)].copy())
        if spool.n_rows == limit:
            break
    if not spool.n_rows:
        raise InputError("The data gave no samples. If it is an iterator that was used before, make a new one.")
    if targets and sum(map(len, targets)) != spool.n_rows:
        raise InputError("Only some samples come with a target. Yield one for all of them, or for none.")
    return spool, SlicedArray(np.concatenate(targets)) if targets else None


def _batches(source: Any) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    batched = True if _is_torch(source, "DataLoader") and source.batch_sampler is not None else None
    if _is_torch(source, "IterableDataset"):
        batched = False
    for item in source:
        if batched is None:
            batched = is_pair(_parts(item))
        yield _split(item, batched=batched)


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        inputs = [key for key in _INPUT_KEYS if key in item] or [key for key in item if key not in _TARGET_KEYS]
        if len(inputs) != 1:
            raise InputError(f"A sample is a dict with the keys {list(item)}. Yield x or (x, y) instead.")
        return item[inputs[0]], next((item[key] for key in _TARGET_KEYS if key in item), None)
    if isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _split(item: Any, *, batched: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """An item's rows and their targets. What is not a class, such as a mask or a box, is left out."""
    x, y = _parts(item)
    rows = pixels(x) if _is_image(x) else to_numpy(x)
    classes = None if y is None or isinstance(y, Mapping) or _is_image(y) else to_numpy(y)
    if not batched:
        rows, classes = rows[None], None if classes is None else classes[None]
    usable = classes is not None and classes.ndim in (1, 2) and len(classes) == len(rows)
    return rows, classes if usable else None


def _shuffles(source: Any) -> bool:
    if not _is_torch(source, "DataLoader") or _is_torch(source.dataset, "IterableDataset"):
        return False
    if isinstance(sampler := source.batch_sampler or source.sampler, Iterator):
        return False  # Looking at the order would use the sampler up.
    with _generators_restored(source):
        order = np.hstack([[-1], *itertools.islice(sampler, 64)])
    return bool((np.diff(order) < 0).any())


def _augments(source: Any) -> bool:
    """Whether any of the first few samples changes when it is read again under another seed."""
    source = source.dataset if _is_torch(source, "DataLoader") else source
    if not _is_indexed(source):
        return False

    def sample(index: int, seed: int) -> bytes:
        with seeded(seed):
            return _split(source[index], batched=False)[0].tobytes()

    try:
        return any(sample(i, 2 * i) != sample(i, 2 * i + 1) for i in range(min(len(source), _N_COMPARED)))
    except (ValueError, InputError):  # samples that only the loader's collate_fn turns into arrays
        return False


def _random_state(source: Any) -> bytes:
    """The state of the global generators. A change in it reveals randomness in a stream that is read only once.

    torch's is left out for a DataLoader, which always draws one seed from it.
    """
    torch = None if _is_torch(source, "DataLoader") else sys.modules.get("torch")
    of_torch = b"" if torch is None else torch.get_rng_state().numpy().tobytes()
    return pickle.dumps((getstate(), np.random.get_state(), of_torch))  # noqa: NPY002


@contextmanager
def _users_code(source: Any) -> Iterator[None]:
    try:
        with seeded(0), _generators_restored(source):
            yield
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        raise InputError(
            f"Reading the {type(source).__name__} failed with {type(error).__name__}: {error}. "
            "Check that a plain loop over it works."
        ) from error


@contextmanager
def _generators_restored(source: Any) -> Iterator[None]:
    with ExitStack() as restore:
        for owner in (source, getattr(source, "sampler", None)):
            generator: Any = getattr(owner, "generator", None)
            if hasattr(generator, "get_state"):
                restore.callback(generator.set_state, generator.get_state())
        yield


def _is_indexed(source: Any) -> bool:
    sized = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return sized and not _is_torch(source, "IterableDataset")


def _is_torch(value: object, name: str) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, getattr(data, name))


def _is_image(value: object) -> bool:
    image = sys.modules.get("PIL.Image")
    return image is not None and isinstance(value, image.Image)


def _warn(message: str) -> None:
    warnings.warn(message, ConcapWarning, stacklevel=3)
