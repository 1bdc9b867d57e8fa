"""Scores for each point of a run: its share of the capacity, and the support that its target has."""

import contextlib
import html
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np

from concap_scale.analysis.given_runs import RunLike, finished_result, names_of, refuse_embeddings, store_of
from concap_scale.analysis.stored_points import ANOTHER_CLASS, StoredPoints
from concap_scale.analysis.work_folder import WorkFolder
from concap_scale.errors import ConcapError, InputError, whole_number
from concap_scale.options import TOP, ResourceOptions, listing_options
from concap_scale.progress import OnProgress, ignore
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.result import Result
from concap_scale.settings import split_solving
from concap_scale.spectrum.per_point import shares_with_errors
from concap_scale.stages.stage3_engine import following
from concap_scale.stages.stage3_records import Matrix, needs_repair
from concap_scale.store import Damaged
from concap_scale.tables import Table, with_nulls

ROUGH = 0.01  # Shares are rough if a typical one's standard error is more than this part of it.
COLUMNS = ("row", "file", "prediction", "target", "share", "support", "agreement", "text")
SHOWN_CHARACTERS = 80
DENSE_UP_TO = 6000  # The eigenvectors of a larger matrix would take over a gigabyte.


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..."


@dataclass(frozen=True, eq=False)
class ExampleScores:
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
        """The arrays as lists, with None in place of NaN."""
        arrays = {name: getattr(self, "texts" if name == "text" else name) for name in COLUMNS}
        columns = {name: None if values is None else values.tolist() for name, values in arrays.items()}
        if self.support is not None:
            columns["support"] = with_nulls(self.support)
        return columns

    def class_name(self, classes: np.ndarray | None, position: int) -> str | None:
        """The name, or else the number, of one entry of `prediction` or `target`."""
        if classes is None:
            return None
        number = int(classes[position])
        return self.class_names.get(
            number, "another" if number == ANOTHER_CLASS and classes is self.prediction else str(number)
        )

    def standing_out(self, count: int = TOP) -> dict[str, np.ndarray]:
        """The positions of the `count` points at each extreme, under a title."""
        if self.like is not None:
            return {f"Row {self.like} and the concepts most like it": np.arange(min(count + 1, len(self.row)))}
        keys = {"Highest share": -self.share, "Lowest share": self.share, "Lowest support": self.support}
        orders = {
            title: (key, np.argsort(key, kind="stable")[:count]) for title, key in keys.items() if key is not None
        }
        known = {title: order[~np.isnan(key[order])] for title, (key, order) in orders.items()}
        return {title: positions for title, positions in known.items() if positions.size}

    def table_of(self, positions: np.ndarray) -> Table:
        """Some of the points, for people to read."""

        def percent(values: np.ndarray | None, i: int) -> str | None:
            return None if values is None or np.isnan(values[i]) else f"{values[i]:.1%}"

        mean = self.share.mean()
        rows = [
            (
                *(str(self.row[i]), None if self.file is None else self.file[i]),
                *(self.class_name(self.target, i), self.class_name(self.prediction, i)),
                *(self.share[i], f"{self.share[i] / mean:.2f}" if mean > 0 else None),
                *(percent(self.support, i), percent(self.agreement, i)),
                None if self.texts is None else _shortened(self.texts[i]),
            )
            for i in positions
        ]
        header = ("row", "file", "target", "prediction", "share (bits)", "times the mean", "support", "agreement")
        return Table("examples", (*header, "text"), rows, "#.3g")

    def tables(self) -> list[Table]:
        """One table of every point, as `concap examples --csv` prints it."""
        columns = {name: values for name, values in self.columns().items() if values is not None}
        for name in ("prediction", "target") if self.class_names else ():
            if name in columns:
                columns[f"{name}_name"] = [self.class_names.get(number) for number in columns[name]]
        return [Table("examples", list(columns), list(zip(*columns.values(), strict=True)))]

    def to_dict(self) -> dict[str, Any]:
        """What `concap examples --json` prints."""
        return {
            name: getattr(self, name) for name in ("name", "capacity", "like", "class_names", "notes")
        } | self.columns()

    def text(self, count: int = TOP) -> str:
        """The `count` points at each extreme, as `concap examples` prints them."""
        parts = [f"{title}\n{self.table_of(found)}" for title, found in self.standing_out(count).items()]
        return "\n\n".join([f"{len(self.row):,} points share {self.capacity:.4f} bits.", *parts, *self.notes])

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        parts = [f"<h4>{title}</h4>{self.table_of(found).html()}" for title, found in self.standing_out().items()]
        return "".join([*parts, *(f"<p>{html.escape(note)}</p>" for note in self.notes)])


def _shares(
    points: StoredPoints, result: Result, notes: list[str], progress: OnProgress, options: ResourceOptions
) -> np.ndarray:
    """An iterative solve left its steps in the run, and they give the shares. An exact one left no eigenvectors."""
    store, request, diagonal = points.store, ControlRecord(points.store).answered, points.diagonal()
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
    if solver != result.solver or solver != "exact":
        notes.append(f"The run holds no solver steps to read the shares from, so they come from a new {solver} solve.")
    # A cluster's workers could not see the scratch folder, so this solve stays on this machine.
    local = {name: value for name, value in options.items() if name not in ("scheduler", "client")}
    with WorkFolder([store], None, {**local, "solver": solver}) as engine:
        matrix = Matrix.of(store)
        engine.require_room(*[matrix] * (2 if solver == "exact" else 1))  # The eigenvectors are a second matrix.
        (found,) = [engine.shares(one, diagonal, on_step) for one, on_step in following([matrix], "shares", progress)]
    return found


def _without_support(points: StoredPoints) -> list[str]:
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


def _position(points: StoredPoints, like: int) -> int:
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
    """Each point's share of the capacity and, with targets, the support that the other concepts give its target.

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
    store, report = store_of(run), progress or ignore
    refuse_embeddings(store)
    result, points = finished_result(store), StoredPoints(store)
    try:
        position = None if like is None else _position(points, like)
        notes = [*result.notes, *_without_support(points)]
        columns: dict[str, Any] = {
            "row": points.rows,
            "share": _shares(points, result, notes, report, options),
            "support": points.support(report),
            "prediction": points.predictions(),
            "target": points.targets,
            "file": None if points.files is None else np.array(points.files, object),
            "texts": None if points.texts is None else np.array(points.texts, object),
            "agreement": None if position is None else points.agreement(position, report),
        }
    except Damaged as damage:
        raise needs_repair(damage) from None
    if position is not None:
        order = np.lexsort((-columns["agreement"], np.arange(points.size) != position))
        columns = {name: None if values is None else values[order] for name, values in columns.items()}
    (name,), row = names_of([store], None), None if like is None else int(like)
    return ExampleScores(name, result.bits, class_names=result.class_names, like=row, notes=tuple(notes), **columns)
