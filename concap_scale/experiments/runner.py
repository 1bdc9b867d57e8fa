"""Runs an experiment: it trains each trial's network, measures it, and writes the tables and figures."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

import safetensors.torch
import torch
import xxhash
from pydantic import TypeAdapter
from torch import nn

from concap_scale.analysis import Comparison, compare, sweep
from concap_scale.analysis.checkpoints import EPOCH
from concap_scale.analysis.history_index import expected_doubts
from concap_scale.analysis.ranking import GAP, rank_results
from concap_scale.analysis.studies import Study
from concap_scale.errors import ConcapError, InputError
from concap_scale.experiments.datasets import Library, Splits
from concap_scale.experiments.networks import build
from concap_scale.experiments.results import Drawing, ExperimentResult, TrialCapacity, draw, write_results
from concap_scale.experiments.settings import TOYS, Experiment, Trial
from concap_scale.experiments.training import Learner, Snapshot, train
from concap_scale.files import write_file
from concap_scale.options import SolveOptions, declared_in
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.remarks import doubt, without_warnings
from concap_scale.runs.driver import Driver
from concap_scale.runs.result import Result
from concap_scale.runs.series import Series, named_progress
from concap_scale.settings import Resources, Settings, settings_of, split_options, split_solving

CHECK_POINTS = 4
ANALYSES = "analyses"


@dataclass(frozen=True)
class FirstStep:
    """The size of a trial's network, and its loss on the first training step."""

    trial: Trial
    parameters: int
    loss: float


def _training_device(resources: Resources) -> str:
    if resources.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device is cuda, but torch finds no GPU. Run `concap doctor`, or use --device cpu.")
    return "cuda" if resources.device != "cpu" and torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _library(experiment: Experiment, data: Path | None) -> Library:
    library = Library(data)
    for trial in experiment.trials:
        library.stored(trial.data)
    return library


def check(experiment: Experiment, data: Path | None = None, **resources: Unpack[SolveOptions]) -> Iterator[FirstStep]:
    """Read the data, and take one step on a few points with each network and optimiser. Nothing is written."""
    device, library = _training_device(split_solving(resources)[1]), _library(experiment, data)
    distinct: dict[object, Trial] = {}
    for trial in experiment.trials:
        distinct.setdefault((trial.data.name, trial.data.side, trial.network, trial.training.optimiser), trial)
    for trial in distinct.values():
        few = replace(trial.data, train=min(CHECK_POINTS, trial.data.train), validation=0, test=1, confusion=0, total=0)
        splits = library.splits(few, trial.seed)
        learner = Learner(trial, splits, device)
        loss = float(learner.step(splits.train))
        if not math.isfinite(loss):
            raise ConcapError(f"The first loss is {loss} ({trial.label}). Lower data.amplitude.")
        yield FirstStep(trial, sum(weight.numel() for weight in learner.network.parameters()), loss)


def _network_folder(trial: Trial, splits: Splits, out: Path) -> Path:
    """Name a network's folder by all that its training depends on, so that equal trials share one folder."""
    network, training = asdict(trial.network), asdict(trial.training)
    # A setting at rest must not rename the networks that were trained before it existed.
    if not trial.training.weight_decay:
        del training["weight_decay"]
    if trial.network.init_scale == 1:
        del network["init_scale"]
    identity = {"network": network, "training": training, "seed": trial.seed}
    identity["fingerprint"] = splits.fingerprint
    name = xxhash.xxh3_64_hexdigest(json.dumps(identity).encode())
    folder = out / "networks" / f"{trial.network.kind}-{trial.data.name}-{name}"
    if not (folder / "settings.json").exists():
        write_file(folder / "settings.json", json.dumps({"data": asdict(trial.data)} | identity, indent=1).encode())
    return folder


def _trained(trial: Trial, splits: Splits, weights: Path) -> nn.Module:
    network = build(trial.network, splits.shape, splits.n_outputs)
    try:
        network.load_state_dict(safetensors.torch.load_file(weights))
    except (FileNotFoundError, safetensors.SafetensorError):
        raise ConcapError(f"{weights} is missing or damaged. Delete its folder to train it again.") from None
    return network.eval()


def _note_tolerance(converged: bool, what: str) -> None:
    if not converged:
        doubt("not_converged", f"{what} did not reach the solver's tolerance. Its estimate is used.")


def _readings(
    series: Series,
    trial: Trial,
    snapshot: Snapshot,
    network: nn.Module,
    splits: Splits,
    folder: Path,
    progress: OnProgress,
    options: SolveOptions,
    is_ranked: bool,
) -> Iterator[TrialCapacity]:
    """Measure one set of weights on each sample of the points, and at each smaller size."""
    points, whole = splits.train.points[: trial.data.train], trial.n_points == trial.data.train
    for sample in range(1 if whole else trial.measure.samples):
        run = folder / f"{snapshot.name}-{trial.n_points}-of-{trial.data.train}-sample-{sample}.zarr"
        own = {**options, "model": network, "data": points, "keep_concepts": False, "context": False}
        if not whole:
            own |= {"samples": trial.n_points, "sample_seed": sample}
        if is_ranked:
            run = run.with_stem(f"{run.stem}-ranked")
            own |= {"targets": splits.train.classes[: len(points)], "sharpness": True}
            own |= {"test_data": splits.test.points, "test_targets": splits.test.classes}
        with Driver(*settings_of(own)) as driver:
            name, expected = f"{trial.label}, epoch {snapshot.epoch}", expected_doubts(snapshot.epoch, EPOCH)
            result = series.measure(driver, name, run, progress, expected)
        _note_tolerance(result.converged, f"The run {run}")
        if sizes := [size for size in trial.measure.sizes if size < trial.n_points]:
            with without_warnings():
                cuts = sweep(
                    [run], sizes, repeats=trial.measure.repeats, out=folder / ANALYSES, progress=progress, **options
                )
            _note_tolerance(cuts.converged, f"A sample cut from {run}")
            for size, repeats in zip(cuts.sizes, cuts.bits[0], strict=True):
                for repeat, bits in enumerate(repeats, sample * trial.measure.repeats):
                    yield TrialCapacity(trial, snapshot, run, int(size), repeat, float(bits))
        yield TrialCapacity(trial, snapshot, run, trial.n_points, sample, result.bits, result)


def _name(reading: TrialCapacity, with_seed: bool) -> str:
    trial = reading.trial
    epoch = f"epoch {reading.snapshot.epoch}" if trial.training.snapshots else ""
    return ", ".join(filter(None, [trial.series, f"seed {trial.seed}" if with_seed else "", epoch]))


def _rank(networks: list[list[TrialCapacity]]) -> Study:
    """Rank networks as a study does. Of a network's readings, the capacity is the mean, and all else is the first's."""
    trials = [readings[0].trial for readings in networks]
    results: list[Result] = []
    for readings in networks:
        assert readings[0].result is not None
        results.append(replace(readings[0].result, bits=fmean(reading.bits for reading in readings)))
    settings: dict[str, list[Any]] = defaultdict(list)
    for trial in trials:
        for name, value in trial.grid:
            settings[name.partition(".")[2]].append(value)
    names, groups = tuple(trial.label for trial in trials), None
    if len({trial.series for trial in trials}) > 1:
        groups = settings["series"] = [trial.series for trial in trials]
    against = rank_results(names, results, GAP, None, dict(settings), groups)
    further = {"seed": [trial.seed for trial in trials], "epoch": [readings[0].snapshot.epoch for readings in networks]}
    return Study(names, tuple(results), against, settings | further)


def _maps(
    experiment: Experiment, readings: list[TrialCapacity], out: Path, progress: OnProgress, options: SolveOptions
) -> dict[str, Comparison]:
    maps = {}
    for panel in dict.fromkeys(trial.panel for trial in experiment.trials):
        own = [reading for reading in readings if reading.trial.panel == panel]
        runs = [reading.run for reading in own]
        with_seed = len({reading.trial.seed for reading in own}) > 1
        names, groups = [_name(reading, with_seed) for reading in own], [reading.trial.series for reading in own]
        with without_warnings():  # The runs' doubts have been said.
            maps[panel] = compare(
                runs, names=names, groups=groups if all(groups) else None, out=out, progress=progress, **options
            )
        _note_tolerance(maps[panel].converged, f"A divergence in {panel or 'the map'}")
    return maps


def run_experiment(
    experiment: Experiment,
    out: Path,
    data: Path | None = None,
    progress: OnProgress = ignore,
    **resources: Unpack[SolveOptions],
) -> ExperimentResult:
    """Train and measure whatever the folder `out` still lacks, then write the tables and figures.

    `resources` are those of `capacity`. Its `device` and `workers` apply to the training too.
    """
    settings, out = split_options(resources), out.expanduser().absolute()
    device, library = _training_device(settings.resources), _library(experiment, data)
    series = Series("experiment", out / experiment.name)
    with series.held():
        stored = TypeAdapter(Experiment).dump_python(experiment, mode="json")
        series.record_call(settings, experiment=stored, data=data and str(data.expanduser().absolute()))
        series.save()
        return _run_trials(series, experiment, library, out, device, progress, {**resources})


def continue_experiment(
    settings: Settings, folder: Path, progress: OnProgress, experiment: dict[str, Any], data: str | None
) -> ExperimentResult:
    """Go on with the experiment that `folder` has recorded."""
    recorded = replace(TypeAdapter(Experiment).validate_python(experiment), name=folder.name)
    options: Any = {
        name: value
        for name, value in (vars(settings.request) | vars(settings.resources)).items()
        if name in declared_in(SolveOptions)
    }
    return run_experiment(recorded, folder.parent, Path(data) if data else None, progress, **options)


def _run_trials(
    series: Series,
    experiment: Experiment,
    library: Library,
    out: Path,
    device: str,
    progress: OnProgress,
    options: SolveOptions,
) -> ExperimentResult:
    total = len(experiment.trials) + 1  # The maps and figures are the last step.
    readings: list[TrialCapacity] = []
    ranked: list[list[TrialCapacity]] = []
    drawings: dict[tuple[str, str], Drawing] = {}
    for done, trial in enumerate(experiment.trials):
        splits = library.splits(trial.data, trial.seed)
        report = named_progress(progress, Progress("trials", done, total, trial.label))
        home = _network_folder(trial, splits, out)
        with _threads(options.get("workers") if device == "cpu" else None):
            snapshots = train(trial, splits, home, device, report)
        torch.cuda.empty_cache()  # The measurement does not draw on torch's pool of GPU memory.
        for snapshot in snapshots:
            if trial.training.keep == "zero-error" and snapshot.train_error:
                doubt(
                    "underfitted",
                    f"{trial.label}: the training error is {snapshot.train_error:.2%}, not zero. The network is "
                    "measured as it is; raise training.epochs or training.attempts to fit it.",
                )
            network = _trained(trial, splits, snapshot.weights(home))
            is_ranked = experiment.against == GAP and not snapshot.train_error
            own = list(_readings(series, trial, snapshot, network, splits, home, report, options, is_ranked))
            readings += own
            if is_ranked:
                ranked.append(own)
        if trial.data.name in TOYS and (trial.panel, trial.series) not in drawings:
            drawings[trial.panel, trial.series] = Drawing(trial.label, network, splits.train)

    report = named_progress(progress, Progress("trials", total - 1, total, "maps"))
    maps = _maps(experiment, readings, out / ANALYSES, report, options) if experiment.against == "map" else {}
    outcome = ExperimentResult(
        experiment, tuple(readings), maps, out / experiment.name, _rank(ranked) if ranked else None
    )
    write_results(outcome, draw(outcome, list(drawings.values())))
    progress(Progress("trials", total, total))
    return outcome
