"""Measures independent networks on the same points, and ranks capacity beside its baselines."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from concap_scale.analysis.checkpoints import Checkpoints, find_checkpoints, split_off_key
from concap_scale.analysis.given_runs import have_other_test_data, name_doubts, open_runs
from concap_scale.analysis.metrics import Entry, JoinedTable, Metrics, join_table
from concap_scale.analysis.ranking import (
    FROM_TEST_DATA,
    GAP,
    OTHER_MEASURES,
    Against,
    RankedMeasure,
    rank_results,
    read_metric,
    read_settings,
)
from concap_scale.analysis.tracking import measure_checkpoint, without_tangents
from concap_scale.errors import Doubt, InputError
from concap_scale.factories import parse_model_args
from concap_scale.files import Folder
from concap_scale.options import CapacityOptions, Options, listing_options
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.remarks import warn
from concap_scale.runs.driver import Driver
from concap_scale.runs.result import INTERVAL, Result
from concap_scale.runs.run import Run
from concap_scale.runs.series import Series, kind_of_series, named_progress, run_name
from concap_scale.settings import Settings, settings_of, split_options
from concap_scale.stages.stage1_baselines import BASELINES
from concap_scale.store.metadata import read_document
from concap_scale.tables import SAMPLING_ERROR, Cell, Table, Tabular, as_cell


@dataclass(frozen=True, eq=False)
class Study(Tabular):
    """Independent networks on the same points, ranked by capacity and by each baseline.

    Attributes:
        names: The name of each network's file.
        results: Each network's `Result`.
        against: The metric, and every measure of each network.
        columns: The user's own columns, with an entry for each network.
        notes: Which of those columns went to the factory.
    """

    names: tuple[str, ...]
    results: tuple[Result, ...]
    against: Against
    columns: Mapping[str, Sequence[Entry]]
    notes: tuple[str, ...] = ()

    @property
    def measures(self) -> dict[str, RankedMeasure]:
        """How well each measure ranks the networks, by its name."""
        return self.against.measures

    @property
    def converged(self) -> bool:
        return all(result.converged for result in self.results)

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        """What casts doubt on the ranking, and then on the values, after the names of their networks."""
        return self.against.doubts + name_doubts(
            zip(self.names, (result.doubts for result in self.results), strict=True)
        )

    def tables(self) -> list[Table]:
        """Return a table of the networks, and one of the measures."""
        fields = {"capacity": "bits", SAMPLING_ERROR: "sampling_error"}
        fields |= {"accuracy": "accuracy", "test accuracy": "test_accuracy"}
        measured = {title: [as_cell(f, getattr(r, f)) for r in self.results] for title, f in fields.items()}
        taken = {*measured, *self.against.others, "gap error"}
        columns: dict[str, Sequence[Cell]] = {"run": self.names}
        for title, entries in self.columns.items():
            if title.casefold() != self.against.metric.casefold():
                columns[f"given {title}" if title in taken else title] = entries
        return [self.against.tabulate_runs({**columns, **measured}), self.against.table()]

    def _shown(self) -> list[Table | str]:
        return [self.tables()[0], *self.against._shown()]

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap study --json` prints."""
        return {
            "names": self.names,
            **self.against.to_dict(),
            "columns": self.columns,
            "converged": self.converged,
            "notes": (*self.notes, *self.against.lacking, *self.doubts),
            "interval_meaning": INTERVAL,
            "results": [result.to_dict() for result in self.results],
        }


@dataclass(frozen=True)
class Design:
    """All that a study is asked, apart from the options of its runs. It is recorded, so that `resume` can finish it."""

    files: dict[str, str]  # by name; each may end in a key
    varied: str  # This is the option that takes the file: "weights" or "model".
    against: str
    vary: Sequence[str]
    table: JoinedTable | None
    arguments: Sequence[str]  # These columns go to the factory.

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Design":
        design = cls(**document)
        return replace(design, table=JoinedTable(**document["table"])) if document["table"] else design

    def list_options(self, shared: Mapping[str, object] | None) -> list[dict[str, object]]:
        """Return the options in which each network differs. `shared` are the factory's arguments for all of them."""
        columns = {name: self.table.read_entries(name) for name in self.arguments if self.table}
        options: list[dict[str, object]] = []
        for row, file in enumerate(self.files.values()):
            entries = {name: column[row] for name, column in columns.items() if column[row] is not None}
            own = parse_model_args(f"{name}={_as_literal(entry)}" for name, entry in entries.items())
            options.append({self.varied: file, "model_args": {**(shared or {}), **own} or None})
        return options

    def require_metric(self, first: Result) -> None:
        """Refuse a metric that neither the table nor the first network has, before the others are measured."""
        if self.against not in OTHER_MEASURES and not (self.table and self.table.has(self.against)):
            read_metric(self.against, [first], self.table)

    def rank(self, results: Sequence[Result]) -> Study:
        names, table = tuple(self.files), self.table
        against = rank_results(names, results, self.against, table, read_settings(self.vary, names, table))
        notes = [f"These columns went to the factory: {', '.join(self.arguments)}."] if self.arguments else []
        return Study(names, tuple(results), against, table.read_columns() if table else {}, tuple(notes))


def _as_literal(entry: Entry) -> Entry:
    """Return a spreadsheet's TRUE or FALSE as a bool's text, since any other text would count as true."""
    return entry.title() if isinstance(entry, str) and entry.lower() in ("true", "false") else entry


def _choose_arguments(options: Options, names: Sequence[str], table: JoinedTable) -> list[str]:
    """List the columns that are named after arguments of the factory. Refuse a network whose own would be a guess."""
    from concap_scale.models import name_factory_arguments

    arguments = [name for name in name_factory_arguments(options.get("model")) if name in table.header]
    if arguments and None in table.rows:
        raise InputError(
            f"{table.where} gives each network its {arguments[0]}, and has no row for "
            f"{names[table.rows.index(None)]}. Add one, or leave that file out with --pattern."
        )
    if twice := set(arguments) & set(split_options(options).inputs.model_args or ()):
        raise InputError(f"{min(twice)} is given by --model-arg, and as a column of {table.where}. Keep one of them.")
    return arguments


def _check_metric(against: str, table: JoinedTable | None, has_test_data: bool) -> None:
    """Refuse a metric that is neither a column of numbers, nor a number that the runs could have."""
    if table and table.has(against):
        table.read_numbers(against)
    elif against in FROM_TEST_DATA and not has_test_data:
        raise InputError(
            f"The study ranks the networks against their {against}, which needs --test-data. Give that, or name a "
            "column of --metrics with --against."
        )
    elif against not in (*BASELINES, *Result.__annotations__, *vars(Result)):
        columns = f", whose columns are: {', '.join(table.header)}" if table else ""
        raise InputError(
            f"No run has a number called {against!r}. Name a field of a result, such as gap or test_accuracy, or a "
            f"baseline, or a column of --metrics{columns}."
        )


def design_study(
    checkpoints: Checkpoints,
    options: Options,
    pattern: str | None = None,
    against: str = GAP,
    metrics: Metrics | None = None,
    vary: str | Sequence[str] = (),
) -> Design:
    """Find the networks and their rows. Refuse, before any work, a study that could not give its table."""
    paths, key = split_off_key(checkpoints)
    found, inputs = find_checkpoints(paths, pattern), split_options(options).inputs
    names, vary = list(found), list(dict.fromkeys([vary] if isinstance(vary, str) else vary))
    if len(found) < 2:
        raise InputError(f"A study ranks two networks or more, and found only {names[0]}. Use `concap run` for one.")
    table = None if metrics is None else join_table(metrics, names, list(found.values()), inputs.encoding)
    read_settings(vary, names, table)
    _check_metric(against, table, has_test_data=inputs.test_data is not None)
    if table:
        table.read_columns()
    files = {name: str(path) if key is None else f"{path}:{key}" for name, path in found.items()}
    arguments = _choose_arguments(options, names, table) if table else []
    return Design(files, "model" if inputs.model is None else "weights", against, vary, table, arguments)


def with_study_defaults(options: Options) -> Options:
    return {**without_tangents(options), "sharpness": options.get("sharpness") is not False}


@listing_options
def study(
    model: object,
    checkpoints: Checkpoints,
    data: object,
    out: Folder | None = None,
    *,
    pattern: str | None = None,
    against: str = GAP,
    metrics: Metrics | None = None,
    vary: str | Sequence[str] = (),
    progress: OnProgress | None = None,
    **options: Unpack[CapacityOptions],
) -> Study:
    """Measure independent networks on the same points, and say how well capacity and each baseline rank them.

    Args:
        model: The model or its factory, as for `capacity`. It is None if the checkpoints are whole models.
        checkpoints: A folder or a list of files, with one network in each. `"FOLDER:KEY"` picks a state dict in each.
        data: The points, as for `capacity`.
        out: A folder that keeps a run for each network. The same call continues, and takes in new networks.
        pattern: A glob that picks the folder's files, such as `"*/final.pt"`.
        against: What to rank against: a field of the results, or a column of `metrics`. The gap needs `test_data`.
        metrics: A CSV file, a DataFrame or a mapping of columns, whose column `run` names the files. A column that
            is named after an argument of the factory gives each network its own value of that argument.
        vary: The columns of `metrics` that are the settings of a grid. Each gets a tau along it alone.
        progress: A function that receives `Progress` events.

    Example:
        >>> import torch
        >>> import concap_scale as cs
        >>> files = ["small.pt", "large.pt"]
        >>> for file, size in zip(files, (1, 2)):
        ...     torch.save({"weight": size * torch.eye(3), "bias": torch.zeros(3)}, file)
        >>> own = {"run": files, "error": [0.1, 0.2]}
        >>> found = cs.analysis.study(torch.nn.Linear(3, 3), files, torch.eye(3), against="error", metrics=own)
        >>> found.measures["jacobian_norm"].tau
        1.0
    """
    shared = with_study_defaults({**options, "model": model, "data": data})
    design = design_study(checkpoints, shared, pattern, against, metrics, vary)
    first = {"model": next(iter(design.files.values()))} if model is None else {}
    return measure_study(settings_of({**shared, **first}), out, progress or ignore, asdict(design))


def measure_study(settings: Settings, out: Folder | None, report: OnProgress, design: dict[str, Any]) -> Study:
    """Measure a run for each network of a recorded `Design`, and rank them."""
    asked, series = Design.from_document(design), Series("study", out)
    results: list[Result] = []
    with series.held(), Driver(*settings) as driver:
        series.record_call(settings, design=design)
        series.record_index({"runs": list(map(run_name, asked.files)), "design": design})
        for name, own in zip(asked.files, asked.list_options(settings.inputs.model_args), strict=True):
            on_progress = named_progress(report, Progress("networks", len(results), len(asked.files), name))
            results.append(measure_checkpoint(series, driver, name, own, on_progress))
            if len(results) == 1:
                asked.require_metric(results[0])
    report(Progress("networks", len(results), len(results)))
    found = asked.rank(results)
    for doubt in found.against.doubts:
        warn(doubt)
    return found


def find_study(given: object) -> Study | None:
    """Return the study that is given, as itself or as its folder, or None for anything else."""
    if isinstance(given, Study):
        return given
    if not isinstance(given, str | os.PathLike) or kind_of_series(Path(given).expanduser()) != "study":
        return None
    folder = Path(given).expanduser().absolute()
    index = read_document(folder)
    runs = [folder / name for name in index.get("runs", ())]
    results = list(filter(None, (Run(run).result for run in runs if run.exists())))
    if not runs or len(results) < len(runs):
        raise InputError(f"The study in {given} is not finished. Run `concap resume` on it first.")
    if have_other_test_data(run.store.manifest for run in open_runs(results)):
        raise InputError(
            f"The networks in {given} were tested on different data, as after a call that did not finish. Run "
            "`concap resume` on it, or repeat the study with the --test-data that all should have."
        )
    return Design.from_document(index["design"]).rank(results)
