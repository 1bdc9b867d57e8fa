"""What a finished run knows about each of its points, read from its arrays a band at a time."""

from functools import cached_property

import numpy as np

from concap_scale.progress import OnProgress, counter
from concap_scale.runs.doubts import without_signs
from concap_scale.store import RunStore, spans

NO_LABEL = -1
ANOTHER_CLASS = -1  # A single chosen output tells its own class from this one.


class StoredPoints:
    """Every array here has one entry for each of the run's N concepts, in the order in which they are stored."""

    def __init__(self, store: RunStore) -> None:
        self.store, self._problem = store, store.manifest.problem
        self.size = self._problem.n_concepts
        self._are_texts = any(entry.name == "input_ids" for entry in self._problem.named)

    @cached_property
    def rows(self) -> np.ndarray:
        """Each point's row in the user's data."""
        stored = self.store.read_finished("indices")
        return np.arange(self.size) if stored is None else stored

    @cached_property
    def targets(self) -> np.ndarray | None:
        stored = self.store.read_finished("targets")
        return None if stored is None else without_signs(self._problem, stored)

    @cached_property
    def files(self) -> list[str] | None:
        return None if self._are_texts else self.store.file_names()

    @cached_property
    def texts(self) -> list[str] | None:
        """The beginning of each text, which a run keeps where it would keep the name of a file."""
        return self.store.file_names() if self._are_texts else None

    @cached_property
    def evaluated(self) -> np.ndarray | None:
        """The point that each column of the labels belongs to, or None if the columns are other points."""
        if self._problem.kind == "labels":
            return np.arange(self.size) if self._problem.n_points == self.size else None
        return self.store.read_finished("eval_indices")

    @cached_property
    def _classes(self) -> np.ndarray:
        """The user's class number for each stored label."""
        ids = self.store.manifest.class_ids
        return np.array(ids, np.int64) if ids else self._problem.model_classes(np.arange(self._problem.n_classes))

    def inputs_at(self, positions: np.ndarray) -> np.ndarray | None:
        """The preprocessed points at some ascending `positions`, if the run holds its points."""
        if "points" not in self.store.stages or (self._problem.named and not self._problem.input_key):
            return None
        return self.store.array("points").read(positions)

    def _bands(self) -> list[slice]:
        return spans(self.size, self.store.manifest.blocks.band)

    def predictions(self) -> np.ndarray | None:
        """The class that each point's own concept gives it, where the run holds that for every point."""
        labels = self.store.read_finished("predictions")
        if labels is None and self.evaluated is not None and len(self.evaluated) == self.size:
            labels = np.concatenate([self.store.array("labels").read(band, band).diagonal() for band in self._bands()])
        return None if labels is None else self._classes[labels]

    def support(self, progress: OnProgress) -> np.ndarray | None:
        """The fraction of the other concepts that give each point its target.

        It is NaN off the evaluation points, and for a target that is not among the chosen outputs.
        """
        evaluated = self.evaluated
        if self.targets is None or evaluated is None or self.size < 2:
            return None
        label_of = {int(number): label for label, number in enumerate(self._classes)}
        otherwise = label_of.get(ANOTHER_CLASS, NO_LABEL) if self._problem.outputs else NO_LABEL
        wanted = np.array([label_of.get(target, otherwise) for target in self.targets[evaluated].tolist()])
        labels, votes = self.store.array("labels"), np.zeros(len(evaluated), np.int64)
        narrow, advance = wanted.astype(labels.dtype), counter(progress, "support", self.size)
        for band in self._bands():
            gives = labels.read(band) == narrow
            own = np.arange(*np.searchsorted(evaluated, [band.start, band.stop]))
            gives[evaluated[own] - band.start, own] = False
            votes += gives.sum(axis=0, dtype=np.uint32)
            advance(len(gives))
        support = np.full(self.size, np.nan)
        unlabelled = np.nan if self._problem.outputs else 0
        support[evaluated] = np.where(wanted == NO_LABEL, unlabelled, votes) / (self.size - 1)
        return support

    def diagonal(self) -> np.ndarray:
        """The diagonal of the density matrix."""
        if self._problem.kind != "matrix":
            return np.full(self.size, 1 / self.size)
        matrix, tiles = self.store.array("matrix"), spans(self.size, self.store.manifest.blocks.tile)
        values = np.concatenate([matrix.read(tile, tile).diagonal().astype(float) for tile in tiles])
        return values / self.store.manifest.trace

    def agreement(self, position: int, progress: OnProgress) -> np.ndarray:
        """The fraction of the points on which each concept agrees with one, or for a matrix their cosine."""
        one = slice(position, position + 1)
        if self._problem.kind == "matrix":
            matrix = self.store.array("matrix")  # Only the tiles on and above its diagonal are stored.
            row = np.concatenate([matrix.read(slice(position), one)[:, 0], matrix.read(one, slice(position, None))[0]])
            return self._cosines(row[None], np.array([position]), np.arange(self.size))[0]
        labels, advance = self.store.array("labels"), counter(progress, "agreement", self.size)
        own, counts = labels.read(one), np.empty(self.size)
        for band in self._bands():
            counts[band] = (labels.read(band) == own).sum(axis=1, dtype=np.uint32)
            advance(band.stop - band.start)
        return counts / self._problem.n_points

    def agreement_among(self, positions: np.ndarray, most_columns: int) -> np.ndarray:
        """The agreement of every pair of some ascending `positions`, judged on a seeded sample of the points."""
        if self._problem.kind == "matrix":
            upper = np.zeros((len(positions),) * 2)
            tiles = positions // self.store.manifest.blocks.tile
            for tile in np.unique(tiles):
                rows, columns = tiles == tile, tiles >= tile
                upper[np.ix_(rows, columns)] = self.store.array("matrix").read(positions[rows], positions[columns])
            return self._cosines(np.triu(upper) + np.triu(upper, 1).T, positions, positions)
        columns = np.sort(np.random.default_rng(0).permutation(self._problem.n_points)[:most_columns])
        labels = self.store.array("labels").read(positions, columns)
        return np.array([(labels == row).sum(axis=1, dtype=np.uint32) for row in labels]) / len(columns)

    def _cosines(self, entries: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        lengths = np.sqrt(np.maximum(self.diagonal() * self.store.manifest.trace, 0))
        scale = np.outer(lengths[rows], lengths[columns])
        return np.divide(entries, scale, out=np.zeros(scale.shape), where=scale > 0)
