import csv
import json
from statistics import fmean, stdev

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats
from typer.testing import CliRunner

from concap_scale.cli import app
from concap_scale.errors import ConcapWarning
from concap_scale.experiments.datasets import Library
from concap_scale.experiments.networks import build
from concap_scale.experiments.results import find_boundaries
from concap_scale.experiments.runner import _network_folder, run_experiment
from concap_scale.experiments.settings import load
from testkit import naive

IMAGES = """
data = { train = 40, test = 20, side = 8, amplitude = 1 }
network.scale = 0.125
training = { learning_rate = 0.01, batch = 8, epochs = 2, snapshots = [0, 2] }
"""
TOY = """
data = { name = "xor", train = 30, test = 30 }
network = { kind = "mlp", units = 16 }
training = { learning_rate = 0.02, epochs = 40 }
"""


def run(tmp_path, text, data=None, name="mine"):
    (tmp_path / f"{name}.toml").write_text(text)
    events = []
    outcome = run_experiment(load(tmp_path / f"{name}.toml"), tmp_path / "out", data, events.append, workers=1)
    return outcome, [event.detail for event in events]


def naive_labels(reading, data):
    trial = reading.trial
    splits = Library(data).splits(trial.data, trial.seed)
    network = build(trial.network, splits.shape, splits.n_outputs)
    network.load_state_dict(safetensors.torch.load_file(reading.snapshot.weights(reading.run.parent)))
    rows = np.sort(np.random.default_rng(reading.sample).choice(trial.data.train, reading.n_points, replace=False))
    return naive.labels(network, splits.train.points[rows])


def test_epochs_match_the_naive_capacity_and_a_map_reuses_their_work(tmp_path, data):
    epochs, details = run(tmp_path, f'against = "epoch"\nmeasure = {{ points = 30, samples = 2 }}{IMAGES}', data)
    labels = [naive_labels(reading, data) for reading in epochs.readings]
    assert [(r.snapshot.epoch, r.sample) for r in epochs.readings] == [(0, 0), (0, 1), (2, 0), (2, 1)]
    assert [r.bits for r in epochs.readings] == pytest.approx([naive.capacity(h) for h in labels], abs=1e-3)
    assert any("epochs" in detail for detail in details)
    assert (epochs.folder / "capacity.png").read_bytes().startswith(b"\x89PNG")

    mapped, details = run(tmp_path, f'against = "map"\nmeasure.points = 30{IMAGES}', data, "map")
    assert not any("epochs" in detail or "labels" in detail for detail in details)
    assert len(list((tmp_path / "out").glob("networks/*/*.zarr"))) == 4
    expected = naive.capacity(np.hstack(labels[::2])) - fmean(map(naive.capacity, labels[::2]))
    with (mapped.folder / "divergences.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert (row["first"], row["second"], float(row["bits"])) == (
        "epoch 0",
        "epoch 2",
        pytest.approx(expected, abs=1e-3),
    )
    assert (mapped.folder / "map-1.pdf").exists()


def test_the_command_summarises_its_readings_over_seeds(tmp_path):
    file, out = tmp_path / "xor.toml", tmp_path / "out"
    file.write_text(f'seeds = [0, 1]\nmeasure = {{ sizes = [10], repeats = 2 }}\nseries."=1+$x$" = {{}}{TOY}')
    command = ["experiment", str(file), "--out", str(out), "--workers", "1"]
    printed = CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout
    summary = json.loads(printed)
    assert summary == json.loads((out / "xor/summary.json").read_text())
    assert str(tmp_path) not in printed
    with (out / "xor/readings.csv").open() as table:
        rows = list(csv.DictReader(table))
    assert (len(rows), {row["series"] for row in rows}) == (6, {"'=1+$x$"})
    assert [cell["x"] for cell in summary["cells"]] == [10, 30]
    for cell in summary["cells"]:
        own = [row for row in rows if int(row["n_points"]) == cell["x"]]
        means = [fmean(float(row["bits"]) for row in own if row["seed"] == seed) for seed in "01"]
        assert (cell["mean_bits"], cell["sd_bits"]) == pytest.approx((fmean(means), stdev(means)))
    assert (out / "xor/tangents.png").exists()
    assert f"{summary['cells'][1]['mean_bits']:.3f}" in CliRunner().invoke(app, command).stdout
    assert "all 2 trials are valid" in CliRunner().invoke(app, [*command, "--check"]).stdout


def test_resume_continues_a_stopped_experiment_without_its_file(tmp_path, concap):
    text = f'against = "network.depth"\nvalues = [1, 2]{TOY}'
    (tmp_path / "unbroken").mkdir()
    unbroken, _ = run(tmp_path / "unbroken", text)

    def stop(event):
        if (event.stage, event.done) == ("trials", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_experiment(load(tmp_path / "unbroken/mine.toml"), tmp_path / "out", None, stop, workers=1)
    (tmp_path / "unbroken/mine.toml").unlink()
    status, printed, _ = concap("resume", tmp_path / "out/mine", "--json")
    assert (status, printed) == (0, json.dumps(unbroken.to_dict()) + "\n")


def test_a_network_keeps_the_folder_that_the_release_gave_it(tmp_path):
    (tmp_path / "mine.toml").write_text(TOY.replace("units = 16", "units = 16, scale = 1").replace("0.02", "1"))
    (trial,) = load(tmp_path / "mine.toml").trials
    assert _network_folder(trial, Library().splits(trial.data, 0), tmp_path).name == "mlp-xor-d6f0be6d54fa5565"


def test_a_network_that_misses_zero_error_is_reported(tmp_path):
    with pytest.warns(ConcapWarning, match="not zero"):
        outcome, _ = run(tmp_path, TOY.replace("epochs = 40", 'epochs = 1, keep = "zero-error", attempts = 2'))
    assert outcome.readings[0].snapshot.attempt == 1
    assert outcome.cells[0].train_error[0] > 0


def test_the_networks_that_fit_are_ranked_as_in_a_study(tmp_path):
    text = TOY.replace("epochs = 40", 'epochs = 40, keep = "zero-error"').replace("test = 30", "test = 500")
    text += "grid.network.init_scale = [1, 1.5]\nseries = { a.seeds = [0, 1], b.training.weight_decay = 50 }"
    with pytest.warns(ConcapWarning, match="b, init_scale 1, seed 0: the training error"):
        outcome, _ = run(tmp_path, f'against = "gap"{text}')
    summary, fitted = json.loads((outcome.folder / "summary.json").read_text()), outcome.readings[:4]
    assert summary["columns"]["init_scale"] == [1, 1, 1.5, 1.5]
    assert summary["gaps"] == pytest.approx([reading.snapshot.test_error for reading in fitted])
    assert summary["measures"]["capacity"]["values"] == [reading.bits for reading in fitted]
    for found in summary["measures"].values():
        assert found["tau"] == pytest.approx(stats.kendalltau(found["values"], summary["gaps"]).statistic)
        assert list(found["axes"]) == ["init_scale"]
    assert "2 network(s) are not ranked" in outcome.notes[-2]
    assert all((outcome.folder / name).exists() for name in ("gap.png", "networks.csv", "correlations.csv"))


def test_a_linear_networks_tangent_lines_are_its_boundary():
    network = torch.nn.Linear(2, 1)
    network.load_state_dict({"weight": torch.tensor([[3.0, 4.0]]), "bias": torch.tensor([-5.0])})
    feet, normals = find_boundaries(network, np.float32([[0, 0], [3, 4], [4, -3]]))
    np.testing.assert_allclose(feet, [[0.6, 0.8], [0.6, 0.8], [4.6, -2.2]], atol=1e-6)
    np.testing.assert_allclose(normals, [[0.6, 0.8]] * 3, atol=1e-6)
