"""`concap bench`, and the peaks that every run records."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from matplotlib.figure import Figure
from safetensors.torch import save_file

import concap_scale as cs
from concap_scale import benchmark
from concap_scale.benchmark import built_in, ceilings, steps
from concap_scale.benchmark.fresh_process import call_afresh
from concap_scale.benchmark.results import Agreement
from concap_scale.cluster.node import gpu_topology
from concap_scale.kernels.cuda import CudaBackend
from concap_scale.kernels.torch import Leaders, TorchBackend
from concap_scale.remarks import warn
from concap_scale.runs.driver import Driver
from concap_scale.settings import Request, Resources, settings_of
from testkit.cuda_emulator import EmulatedDevice
from tests.runs.test_context import X, network
from tests.store import runs

ON_A_CPU = {"device": "cpu", "memory": "2GB"}


@pytest.fixture
def steps_called(monkeypatch):
    """Calls each step in this process, which saves its start, and lists the folders that the steps were given."""
    called = []

    def call_here(step, *arguments, on_progress=lambda _: None):
        called.append(arguments[0].name.removesuffix(".scratch.zarr").partition("survey-")[0] or "survey")
        return step(*arguments, on_progress)

    monkeypatch.setattr(benchmark, "call_afresh", call_here)
    monkeypatch.setattr("concap_scale.runs.driver.Driver._calibrate", lambda *_, **__: None)
    return called


def peak_of_newest_child(process):
    """Watch a process from outside, and return the kernel's high-water mark of the last child that it starts."""
    peaks = {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, TypeError):  # The child has just ended.
            for child in psutil.Process(process.pid).children():
                status = Path(f"/proc/{child.pid}/status").read_text()
                peaks[child.pid] = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
        time.sleep(0.02)
    return list(peaks.values())[-1]


def test_the_built_in_job_reports_the_peak_that_an_outside_process_sees(tmp_path):
    command = [sys.executable, "-m", "concap_scale", "bench", "--sizes", "2000", "--device", "cpu", "--json"]
    with (tmp_path / "out.json").open("w") as out:
        process = subprocess.Popen(command, stdout=out, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
        outside = peak_of_newest_child(process)
    text = (tmp_path / "out.json").read_text()
    (row,), projection = (json.loads(text)[key] for key in ("rows", "projection"))
    assert (process.returncode, row["n"], row["dense_bytes"], projection["n"]) == (0, 2000, 32 * 10**6, 60_000)
    assert row["peak_bytes"] == pytest.approx(outside, rel=0.1)
    assert row["peak_bytes"] <= row["planned_peak_bytes"]
    assert "/" not in text and "bits" not in text
    assert not list(tmp_path.glob("concap-*"))


def test_a_fresh_process_passes_on_progress_warnings_and_errors():
    def step(name, on_progress):
        print("A model may print.")
        on_progress(cs.Progress(name, os.getpid(), 1))
        warn("Mind this.")
        raise cs.InputError("Mend that.")

    events = []
    with pytest.warns(cs.ConcapWarning, match="Mind this"), pytest.raises(cs.InputError, match="Mend that"):
        call_afresh(step, "labels", on_progress=events.append)
    assert events[0].stage == "labels" and events[0].done != os.getpid()
    with pytest.raises(cs.ConcapError, match=r"status -9 .* lower --memory"):
        call_afresh(lambda _: os.kill(os.getpid(), 9))
    with pytest.raises(cs.InputError, match="Give them as files"):
        call_afresh(step, (row for row in X))


def test_sizes_growth_projection_and_speed_up(steps_called, tmp_path):
    found = cs.bench(network(), X, sizes=[400, 100, 200], workers=[2, 1], **ON_A_CPU)
    assert steps_called == ["survey", "n100", "n200", "n400", "n400-workers1"]
    assert [row.n for row in found.rows] == [100, 200, 400]
    assert list(found.rows[0].stages) == ["inputs", "tangents", "labels", "similarity", "spectrum"]
    assert found.rows[-1].seconds == pytest.approx(found.seconds_by_workers[2])
    assert found.speed_up == {1: 1, 2: found.seconds_by_workers[1] / found.seconds_by_workers[2]}

    whole = cs.capacity(network(), X, tmp_path / "whole", **ON_A_CPU).path
    disk = sum(path.stat().st_size for path in whole.rglob("*") if path.is_file())
    assert found.projection["disk_bytes"] == pytest.approx(disk, rel=0.5)
    made_up = replace(found, rows=tuple(replace(row, seconds=3e-4 * row.n**2) for row in found.rows))
    assert made_up.growth["seconds"] == pytest.approx(2)
    assert "N^2.00" in str(made_up) and "1,200, projected" in str(made_up)
    assert len(cs.analysis.plots.benchmark_curves(found).axes) == 3
    memory, *others = Figure().subplots(3)
    cs.analysis.plots.benchmark_curves(found, ax=memory)
    assert (memory.get_ylabel(), [axes.has_data() for axes in others]) == ("bytes", [False, False])
    cs.analysis.plots.benchmark_curves(found, ax=others)
    assert [axes.get_ylabel() for axes in others] == ["bytes", "seconds"]
    assert found.to_frame()["peak_bytes"].tolist() == [row.peak_bytes for row in found.rows]


def test_a_stopped_benchmark_goes_on_and_one_with_other_options_is_refused(steps_called, tmp_path, concap):
    files, out = runs.Files.make(tmp_path / "inputs"), tmp_path / "bench"

    def stop(event):
        if event.detail.startswith("n20: labels"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cs.bench(out=out, progress=stop, **files.options())
    steps_called.clear()
    status, output, _ = concap("resume", out, "--json")
    assert (status, [row["n"] for row in json.loads(output)["rows"]]) == (0, [10, 20, 40])
    assert steps_called == ["n20", "n40"]
    assert json.loads(concap("resume", out, "--json")[1]) == json.loads(output)
    assert not list(out.glob("*.zarr"))
    with pytest.raises(cs.InputError, match="other options"):
        cs.bench(out=out, **files.options(memory="3GB"))
    assert json.loads(concap("status", out, "--json")[1])["state"] == "finished"


def test_a_folder_of_objects_is_not_continued_and_a_killed_size_starts_again(steps_called, tmp_path):
    cs.bench(network(), X, tmp_path / "bench", sizes=[20], **ON_A_CPU)
    with pytest.raises(cs.InputError, match="was a Python object"):
        cs.bench(network(), 2 * X, tmp_path / "bench", sizes=[20], **ON_A_CPU)

    run, events = cs.capacity(network(), X[:20], tmp_path / "run", **ON_A_CPU).path, []
    (run / "control" / "lease-1").touch()
    steps.measure_run(run, settings_of({"model": network(), "data": X[:20], **ON_A_CPU}), events.append)
    assert "labels" in {event.stage for event in events}


def test_a_users_run_in_the_folder_is_not_taken_for_a_timed_one(steps_called, tmp_path):
    cs.bench(out=tmp_path / "bench", sizes=[20], **ON_A_CPU)
    own = cs.capacity(network(), X[:20], tmp_path / "bench" / "n20.zarr", **ON_A_CPU)
    cs.resume(tmp_path / "bench")
    assert cs.open_run(own.path).result.bits == own.bits


def test_the_built_in_network_never_writes_to_a_users_files(steps_called, tmp_path):
    save_file(built_in.network().state_dict(), tmp_path / "mine.safetensors")
    np.savez(tmp_path / "points.npz", x=np.random.default_rng(0).normal(size=(20, 64)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    cs.bench(steps.BUILT_IN, f"{tmp_path}/points.npz:x", weights=tmp_path / "mine.safetensors", sizes=[20], **ON_A_CPU)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_timed_size_uses_every_gpu_however_small(tmp_path):
    with Driver(None, Request(), Resources(), topology=gpu_topology(4, 10**10)) as driver:
        driver._pool.expect(1)
        assert driver._pool.in_this_process
        driver.use_every_worker()
        driver._pool.expect(1)
        assert not driver._pool.in_this_process


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [2000]}, "asks for 2,000 points, and the data has 1,200"),
        ({"sizes": [0]}, "--sizes"),
        ({"memory": "100MB"}, "of memory, and the budget is 100 MB"),
        ({"model": None}, "need --model"),
        ({"client": object()}, "scheduler"),
    ],
)
def test_a_bad_call_is_refused_before_any_size_runs(steps_called, tmp_path, options, message):
    with pytest.raises(cs.InputError, match=message):
        cs.bench(**{"model": network(), "data": X, "out": tmp_path / "bench", **ON_A_CPU} | options)
    assert set(steps_called) <= {"survey"}


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_route_that_disagrees_with_the_cpu_fails_the_node(steps_called, tmp_path, monkeypatch, concap, is_sound):
    describe, labels = steps._describe_machine, Leaders.labels
    monkeypatch.setattr(steps, "_describe_machine", lambda plan: describe(plan) | {"device": "cuda"})
    monkeypatch.setattr(benchmark, "GPU_ROUTES", [("cpu", "torch", "implicit"), ("cpu", "torch", "tiles")])
    monkeypatch.setattr(steps, "measure_kernels", lambda *_: [{"kernels": "torch", "kernel": "tiles", "seconds": 1.0}])
    backend = TorchBackend("cpu")  # It has passed its self-test before the fault comes.
    monkeypatch.setattr("concap_scale.kernels.torch.create", lambda *_: backend)
    if not is_sound:
        monkeypatch.setattr(Leaders, "labels", lambda self: labels(self).flip(1))
    files = runs.Files.make(tmp_path / "inputs")
    flags = [word for name, value in files.options().items() for word in (f"--{name}", value)]
    status, output, _ = concap("bench", *flags, "--sizes", "40", "--json")
    found = json.loads(output)
    assert (status, found["passed"]) == (int(not is_sound), is_sound)
    assert [entry["passed"] for entry in found["agreement"]] == [is_sound] * 2
    assert str(tmp_path) not in output


def test_the_checks_of_a_gpu_are_shown(steps_called):
    checks = (Agreement("cupy", "tiles", True, 1e-5, 2e-6), Agreement("torch", "tiles", False, error="It broke."))
    kernel = {"kernels": "cupy", "kernel": "tiles", "seconds": 2.0, "ceiling_seconds": 1.0, "share_of_ceiling": 0.5}
    text = str(replace(cs.bench(network(), X, sizes=[20], **ON_A_CPU), agreement=checks, kernels=(kernel,)))
    assert re.search(r"cupy +tiles +ok +1e-05 +2e-06\ntorch +tiles +FAILED +It broke", text)
    assert re.search(r"share of ceiling\ncupy +tiles +2 +1 +0.5", text)


@pytest.mark.parametrize("make", [TorchBackend, lambda: CudaBackend(device=EmulatedDevice())], ids=["torch", "CuPy"])
def test_each_kernel_is_timed_beside_its_ceiling(make):
    rows = ceilings.measure_backend(make(), "cpu", ceilings.Sizes(16, 32, 16, (32, 16), blocks=2))
    assert [row["kernel"] for row in rows] == ["labels", "tiles", "implicit"]
    for row in json.loads(json.dumps(rows)):
        assert row["share_of_ceiling"] == pytest.approx(row["ceiling_seconds"] / row["seconds"])


def test_a_run_keeps_its_highest_peak_and_status_shows_it_beside_the_plan(tmp_path, concap):
    run, ballast = runs.create(tmp_path / "run", labels=np.eye(runs.N, dtype=int)), []

    def swell(event):
        if event.stage == "similarity" and event.done == 1:
            ballast.append(np.ones(300 * 10**6, np.uint8))
            time.sleep(0.2)
            ballast.clear()

    before = psutil.Process().memory_info().rss
    first = cs.resume(run, progress=swell)
    assert first.peak_bytes - before == pytest.approx(300 * 10**6, rel=0.3)
    assert first.peak_device_bytes is None
    assert cs.resume(run, solver="lanczos").peak_bytes == first.peak_bytes
    status = json.loads(concap("status", run, "--json")[1])
    assert (status["peak_bytes"], status["planned_peak_bytes"] > 0) == (first.peak_bytes, True)
    assert "peak memory" in concap("status", run)[1]
