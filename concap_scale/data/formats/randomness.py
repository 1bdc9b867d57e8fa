"""Tells a loader that only shuffles from one that gives other rows each time, which is no data set to measure."""

import itertools
import pickle
import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import xxhash

from concap_scale.borrowed import seeded
from concap_scale.data.arrays import is_a
from concap_scale.data.formats.samples import Batch
from concap_scale.remarks import is_accepted, refuse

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
