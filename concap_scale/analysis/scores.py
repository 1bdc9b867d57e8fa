"""Scores for each point of a run, such as its share of the capacity and the support that its target has."""

import contextlib
import html
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from concap_scale.analysis.given_runs import RunLike, open_runs, refuse_embeddings
from concap_scale.analysis.work_folder import WorkFolder
from concap_scale.errors import ConcapError, InputError, whole_number
from concap_scale.options import TOP, ResourceOptions, listing_options
from concap_scale.progress import OnProgress, count_progress, ignore
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.result import Result
from concap_scale.settings import split_solving
from concap_scale.spectrum.per_point import shares_with_errors
from concap_scale.stages.stage1_baselines import without_signs
from concap_scale.stages.stage3_engine import report_each
from concap_scale.stages.stage3_records import Matrix, needs_repair
from concap_scale.store.manifest import spans
from concap_scale.store.metadata import Damaged
from concap_scale.store.run import RunStore
from concap_scale.tables import Table, Tabular, with_nulls

ROUGH = 0.01  # Shares are rough if a typical one's standard error is more than this part of it.
COLUMNS = ("row", "file", "prediction", "target", "share", "support", "agreement", "text")
SHOWN_CHARACTERS = 80
DENSE_UP_TO = 6000  # The eigenvectors of a larger matrix would take over a gigabyte.
NO_LABEL = -1
ANOTHER_CLASS = -1  # A single chosen output tells its own class from this one.


class StoredPoints:
    """What a finished run knows about each of its points, read from its arrays a band at a time.

    Every array here has one entry for each of the run's N concepts, in the order in which they are stored.
    """

    def __init__(self, store: RunStore) -> None:
        self.store, self._problem = store, store.manifest.problem
        self.size = self._problem.n_concepts
        self._bands = spans(self.size, store.manifest.blocks.band)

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

    def read_predictions(self) -> np.ndarray | None:
        """Return the class that each point's own concept gives it, if the run holds that for every point."""
        labels = self.store.read_finished("predictions")
        if labels is None and self.evaluated is not None and len(self.evaluated) == self.size:
            labels = np.concatenate([self.store.array("labels").read(band, band).diagonal() for band in self._bands])
        return None if labels is None else self._classes[labels]

    def measure_support(self, progress: OnProgress) -> np.ndarray | None:
        """Return the fraction of the other concepts that give each point its target.

        It is NaN off the evaluation points, and for a target that is not among the chosen outputs.
        """
        evaluated = self.evaluated
        if self.targets is None or evaluated is None or self.size < 2:
            return None
        label_of = {int(number): label for label, number in enumerate(self._classes)}
        otherwise = label_of.get(ANOTHER_CLASS, NO_LABEL) if self._problem.outputs else NO_LABEL
        wanted = np.array([label_of.get(target, otherwise) for target in self.targets[evaluated].tolist()])
        labels, votes = self.store.array("labels"), np.zeros(len(evaluated), np.int64)
        narrow, advance = wanted.astype(labels.dtype), count_progress(progress, "support", self.size)
        for band in self._bands:
            gives = labels.read(band) == narrow
            own = np.arange(*np.searchsorted(evaluated, [band.start, band.stop]))
            gives[evaluated[own] - band.start, own] = False  # A point's own concept has no vote.
            votes += gives.sum(axis=0, dtype=np.uint32)
            advance(len(gives))
        support = np.full(self.size, np.nan)
        unlabelled = np.nan if self._problem.outputs else 0
        support[evaluated] = np.where(wanted == NO_LABEL, unlabelled, votes) / (self.size - 1)
        return support

    def read_diagonal(self) -> np.ndarray:
        """Return the diagonal of the density matrix."""
        if self._problem.kind != "matrix":
            return np.full(self.size, 1 / self.size)
        matrix, tiles = self.store.array("matrix"), spans(self.size, self.store.manifest.blocks.tile)
        values = np.concatenate([matrix.read(tile, tile).diagonal().astype(float) for tile in tiles])
        return values / self.store.manifest.trace

    def measure_agreement(self, position: int, progress: OnProgress) -> np.ndarray:
        """Return the fraction of the points on which each concept agrees with one, or for a matrix their cosine."""
        one = slice(position, position + 1)
        if self._problem.kind == "matrix":
            matrix = self.store.array("matrix")  # Only the tiles on and above its diagonal are stored.
            row = np.concatenate([matrix.read(slice(position), one)[:, 0], matrix.read(one, slice(position, None))[0]])
            return self._divide_by_lengths(row[None], np.array([position]), np.arange(self.size))[0]
        labels, advance = self.store.array("labels"), count_progress(progress, "agreement", self.size)
        own, counts = labels.read(one), np.empty(self.size)
        for band in self._bands:
            counts[band] = (labels.read(band) == own).sum(axis=1, dtype=np.uint32)
            advance(band.stop - band.start)
        return counts / self._problem.n_points

    def measure_agreement_among(self, positions: np.ndarray, most_columns: int) -> np.ndarray:
        """Return the agreement of every pair of some ascending `positions`, judged on a seeded sample of the points."""
        if self._problem.kind == "matrix":
            upper = np.zeros((len(positions),) * 2)
            tiles = positions // self.store.manifest.blocks.tile
            for tile in np.unique(tiles):
                rows, columns = tiles == tile, tiles >= tile
                upper[np.ix_(rows, columns)] = self.store.array("matrix").read(positions[rows], positions[columns])
            return self._divide_by_lengths(np.triu(upper) + np.triu(upper, 1).T, positions, positions)
        columns = np.sort(np.random.default_rng(0).permutation(self._problem.n_points)[:most_columns])
        labels = self.store.array("labels").read(positions, columns)
        return np.array([(labels == row).sum(axis=1, dtype=np.uint32) for row in labels]) / len(columns)

    def _divide_by_lengths(self, entries: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        lengths = np.sqrt(np.maximum(self.read_diagonal() * self.store.manifest.trace, 0))
        scale = np.outer(lengths[rows], lengths[columns])
        return np.divide(entries, scale, out=np.zeros(scale.shape), where=scale > 0)


def _shorten_text(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..."


@dataclass(frozen=True, eq=False)
class ExampleScores(Tabular):
    """The points of one run. Each array has an entry per point, and is None if the run does not allow it.

    Attributes:
        name: The name of the run.
        capacity: Its capacity in bits, which the shares add up to.
        row: Each point's row in the user's data, counted from 0.
        share: Its part of the capacity in bits, the diagonal of `-rho log2 rho`. It is high for a rare concept.
        support: The fraction of the other concepts that give the point its target. It is NaN for a point that is not
            an evaluation point, or whose target is not among the chosen outputs.
        prediction: The class that the network gives the point. With a single chosen output, -1 is any other class.
        target: Its true class.
        file: The name of its file, if the data was a folder of files.
        class_names: The name of each class number, where the data gave names.
        like: The row that was asked about. The points then run from that one to the least like it.
        agreement: With `like`, the fraction of the evaluation points on which the two concepts agree.
        notes: What the run does not allow, and whatever casts doubt on its capacity.
        texts: The first 200 characters of its text, if a tokenizer read the data.
    """

    name: str
    capacity: float
    row: np.ndarray = field(repr=False)
    share: np.ndarray = field(repr=False)
    support: np.ndarray | None = field(repr=False)
    prediction: np.ndarray | None = field(repr=False)
    target: np.ndarray | None = field(repr=False)
    file: np.ndarray | None = field(repr=False)
    class_names: dict[int, str] = field(repr=False)
    like: int | None
    agreement: np.ndarray | None = field(repr=False)
    notes: tuple[str, ...]
    texts: np.ndarray | None = field(default=None, repr=False)

    def columns(self) -> dict[str, list | None]:
        """Return the arrays as lists, with None in place of NaN."""
        arrays = {name: getattr(self, "texts" if name == "text" else name) for name in COLUMNS}
        columns = {name: None if values is None else values.tolist() for name, values in arrays.items()}
        if self.support is not None:
            columns["support"] = with_nulls(self.support)
        return columns

    def class_name(self, classes: np.ndarray | None, position: int) -> str | None:
        """Return the name, or else the number, of one entry of `prediction` or `target`."""
        if classes is None:
            return None
        number = int(classes[position])
        is_another = number == ANOTHER_CLASS and classes is self.prediction
        return self.class_names.get(number, "another" if is_another else str(number))

    def standing_out(self, count: int = TOP) -> dict[str, np.ndarray]:
        """Return the positions of the `count` points at each extreme, under a title."""
        if self.like is not None:
            return {f"Row {self.like} and the concepts most like it": np.arange(min(count + 1, len(self.row)))}
        keys = {"Highest share": -self.share, "Lowest share": self.share, "Lowest support": self.support}
        extremes = {}
        for title, key in keys.items():
            if key is not None:
                lowest = np.argsort(key, kind="stable")[:count]
                extremes[title] = lowest[~np.isnan(key[lowest])]
        return {title: positions for title, positions in extremes.items() if positions.size}

    def table_of(self, positions: np.ndarray) -> Table:
        """Return a table of some of the points, for people to read."""

        def percent(values: np.ndarray | None, i: int) -> str | None:
            return None if values is None or np.isnan(values[i]) else f"{values[i]:.1%}"

        mean = self.share.mean()
        rows = [
            (
                *(str(self.row[i]), None if self.file is None else self.file[i]),
                *(self.class_name(self.target, i), self.class_name(self.prediction, i)),
                *(self.share[i], f"{self.share[i] / mean:.2f}" if mean > 0 else None),
                *(percent(self.support, i), percent(self.agreement, i)),
                None if self.texts is None else _shorten_text(self.texts[i]),
            )
            for i in positions
        ]
        header = ("row", "file", "target", "prediction", "share (bits)", "times the mean", "support", "agreement")
        return Table("examples", (*header, "text"), rows, "#.3g")

    def tables(self) -> list[Table]:
        """Return one table of every point, as `concap examples --csv` prints it."""
        columns = {name: values for name, values in self.columns().items() if values is not None}
        for name in ("prediction", "target"):
            if self.class_names and name in columns:
                columns[f"{name}_name"] = [self.class_names.get(number) for number in columns[name]]
        return [Table("examples", list(columns), list(zip(*columns.values(), strict=True)))]

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap examples --json` prints."""
        about = {name: getattr(self, name) for name in ("name", "capacity", "like", "class_names", "notes")}
        return about | self.columns()

    def text(self, count: int = TOP) -> str:
        """Return the `count` points at each extreme, as `concap examples` prints them."""
        parts = [f"{title}\n{self.table_of(found)}" for title, found in self.standing_out(count).items()]
        return "\n\n".join([f"{len(self.row):,} points share {self.capacity:.4f} bits.", *parts, *self.notes])

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        parts = [f"<h4>{title}</h4>{self.table_of(found).html()}" for title, found in self.standing_out().items()]
        return "".join([*parts, *(f"<p>{html.escape(note)}</p>" for note in self.notes)])


def _find_shares(
    points: StoredPoints, result: Result, notes: list[str], progress: OnProgress, options: ResourceOptions
) -> np.ndarray:
    """Return each point's share of the capacity, and add to `notes` if the shares are rough or need a new solve.

    An iterative solve left its steps in the run, and they give the shares. An exact one left no eigenvectors.
    """
    store, request, diagonal = points.store, ControlRecord(points.store).answered, points.read_diagonal()
    if result.solver != "exact":
        with contextlib.suppress(ConcapError):
            found, errors = shares_with_errors(result.spectrum, store.spectrum(request.key(points.size)), diagonal)
            error, share = np.median(errors), np.median(found)
            if error > ROUGH * share > 0:
                notes.append(
                    f"The shares are rough: each is uncertain by about {error / share:.1%}, so their order may be "
                    f"wrong. Resume with a --tol well below its ± {result.spectrum.entropy.half_width:.2g} bits."
                )
            return found
    solver = "exact" if points.size <= DENSE_UP_TO else "lanczos"
    if solver != "exact" or result.solver != "exact":
        notes.append(f"The run holds no solver steps to read the shares from, so they come from a new {solver} solve.")
    # A cluster's workers could not see the scratch folder, so this solve stays on this machine.
    local = {name: value for name, value in options.items() if name not in ("scheduler", "client")}
    with WorkFolder([store], None, {**local, "solver": solver}, has_out=False) as engine:
        matrix = Matrix.of(store)
        held = [matrix, matrix] if solver == "exact" else [matrix]  # The eigenvectors are a second matrix.
        engine.require_room(*held)
        (found,) = [engine.shares(one, diagonal, on_step) for one, on_step in report_each([matrix], "shares", progress)]
    return found


def _explain_missing_support(points: StoredPoints) -> list[str]:
    """Say why some or all of the points have no support."""
    if points.store.manifest.problem.kind == "matrix":
        return ["A run of a matrix has no labels, so its points have no prediction and no support."]
    if points.evaluated is None:
        return ["There is no support, because the concepts were judged on other points than their own."]
    if points.targets is None:
        return ["There is no support, because the run has no targets. Repeat its command with --targets to add them."]
    if points.size < 2:
        return ["There is no support, because the run has one concept."]
    notes = []
    if len(points.evaluated) < points.size:
        notes.append(f"Only the {len(points.evaluated):,} evaluation points have a support.")
    outputs = points.store.manifest.problem.outputs or ()
    if len(outputs) > 1 and not np.isin(points.targets, outputs).all():
        notes.append("A point whose target is not among the --outputs has no support.")
    return notes


def _find_position(points: StoredPoints, like: int) -> int:
    found = np.flatnonzero(points.rows == whole_number(like, "--like", 0))
    if not found.size:
        raise InputError(
            f"--like is {like}, and the run does not hold that row. It has {points.size:,} rows of the data, between "
            f"{points.rows.min()} and {points.rows.max()}. Give one that `concap examples` lists."
        )
    return int(found[0])


@listing_options
def examples(
    run: RunLike, *, like: int | None = None, progress: OnProgress | None = None, **options: Unpack[ResourceOptions]
) -> ExampleScores:
    """Find each point's share of the capacity and, with targets, the support that other concepts give its target.

    It needs no model, and reads the labels a band at a time. The resource options matter only for a run that was
    solved exactly, whose eigenvectors are computed here.

    Args:
        run: A finished run's folder, a `Run`, or a `Result` that was measured with `out=`. It is only read.
        like: A row of the data. The points are then ordered by the agreement of their concepts with that row's.
        progress: A function that receives `Progress` events.

    Example:
        >>> import concap_scale as cs
        >>> run = cs.entropy(labels=[[0, 0, 0], [0, 0, 0], [1, 1, 1]], targets=[0, 0, 1], out="three.zarr")
        >>> found = cs.analysis.examples(run)
        >>> found.share.round(3).tolist(), found.support.tolist()
        ([0.195, 0.195, 0.528], [0.5, 0.5, 0.0])
    """
    split_solving(options)
    (given,) = open_runs([run])
    refuse_embeddings([given])
    result, points, report = given.result, StoredPoints(given.store), progress or ignore
    try:
        position = None if like is None else _find_position(points, like)
        notes = [*result.notes, *_explain_missing_support(points)]
        names = given.store.file_names()
        columns: dict[str, Any] = {
            "row": points.rows,
            "share": _find_shares(points, result, notes, report, options),
            "support": points.measure_support(report),
            "prediction": points.read_predictions(),
            "target": points.targets,
            "file": None if names is None else np.array(names, object),
            "agreement": None if position is None else points.measure_agreement(position, report),
        }
    except Damaged as damage:
        raise needs_repair(damage) from None
    if any(entry.name == "input_ids" for entry in given.problem.named):
        # A run keeps the beginning of each text where it would keep the name of a file.
        columns["texts"], columns["file"] = columns["file"], None
    if position is not None:
        order = np.lexsort((-columns["agreement"], np.arange(points.size) != position))
        columns = {name: None if values is None else values[order] for name, values in columns.items()}
    row = None if like is None else int(like)
    return ExampleScores(
        given.name, result.bits, class_names=result.class_names, like=row, notes=tuple(notes), **columns
    )
