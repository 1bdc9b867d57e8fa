import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import concap_scale as cs
from concap_scale.cluster.node import Topology, gpu_topology
from concap_scale.option_checks import check_seconds
from concap_scale.options import as_arguments
from concap_scale.planning.advice import Disk, find_refusal, fit_to_time, refuse_unless_it_fits
from concap_scale.planning.plan import MOST_BLOCKS, Planner, choose_blocks
from concap_scale.runs.driver import Driver
from concap_scale.settings import Request, Resources
from concap_scale.stages.costs import Budget, Rates
from concap_scale.store.arrays import Scaling
from concap_scale.store.manifest import Problem
from concap_scale.submit import MEMORY_PER_GPU
from testkit import naive
from testkit.plans import plan as launch_plan
from tests.store import runs

GB = 10**9


def plan_for(n, outputs=10, features=784, memory=4 * GB, workers=2, **request):
    problem = Problem("model", n, n, sample_shape=(features,)).with_outputs(outputs, features, activation_bytes=10**6)
    budget = Budget(Topology("cpu", workers, memory))
    return Planner(problem, choose_blocks(problem, budget), budget, Request(**request)).plan()


@given(
    n=st.integers(1, 2_000_000),
    outputs=st.integers(1, 1000),
    features=st.integers(1, 50_000),
    memory=st.integers(GB, 200 * GB),
    workers=st.integers(1, 128),
)
def test_a_plan_that_is_accepted_stays_in_its_budget(n, outputs, features, memory, workers):
    plan = plan_for(n, outputs, features, memory, workers)
    assert plan.blocks.band % plan.blocks.batch == plan.blocks.batch % plan.blocks.model == 0
    for stage in plan.stages.values():
        assert 1 <= stage.allowance.at_once <= workers
        assert stage.peak_memory <= memory or stage.least_memory > memory


def test_small_jobs_are_exact_and_large_ones_skip_the_cubic_stage():
    assert (plan_for(2000).solver, plan_for(2000).route) == ("exact", "tiles")
    assert (plan_for(60_000).solver, plan_for(60_000).route) == ("lanczos", "implicit")
    assert plan_for(8000, tol=1e-6).solver == "exact"


def test_a_tight_budget_runs_fewer_tasks_at_once():
    tasks = [plan_for(60_000, memory=m, workers=64).stages["labels"].allowance.at_once for m in (2 * GB, 100 * GB)]
    assert tasks[0] < 10 < tasks[1]


def test_a_refusal_gives_both_figures_and_a_budget_that_fits(tmp_path):
    with pytest.raises(
        cs.InputError, match=r"needs 3\d(\.\d)? GB of memory, and the budget is 4 GB.*--solver lanczos"
    ) as refusal:
        refuse_unless_it_fits(plan_for(60_000, solver="exact"), tmp_path)
    suggested = float(str(refusal.value).split("--memory ")[1].split("GB")[0])
    assert (
        plan_for(60_000, solver="exact", memory=int(suggested * GB)).stages["spectrum"].least_memory <= suggested * GB
    )


def test_a_run_too_large_for_the_disk_names_what_would_shrink_it(tmp_path):
    with pytest.raises(cs.InputError, match=r"of disk, and .* free.*--similarity implicit.*--eval-points"):
        refuse_unless_it_fits(plan_for(50_000_000, memory=10**13, similarity="tiles"), tmp_path)


def test_a_hopeless_job_is_refused_without_reading_it(tmp_path):
    class Endless:
        shape, dtype, rows_read = (10**7, 10**7), np.dtype("u1"), 0

        def __getitem__(self, rows):
            Endless.rows_read += rows.stop - rows.start
            return np.zeros((rows.stop - rows.start, self.shape[1]), self.dtype)

    with pytest.raises(cs.InputError, match="needs"):
        cs.entropy(labels=Endless(), out=tmp_path / "run")
    assert Endless.rows_read < 10
    assert not (tmp_path / "run").exists()


def test_the_plan_writes_nothing_and_foretells_the_disk(tmp_path):
    options = {"labels": naive.smooth_labels(2048, 1024), "solver": "lanczos", "similarity": "tiles"}
    plan = launch_plan(tmp_path / "run", **options)
    assert plan.calibrated
    assert not list(tmp_path.iterdir())
    cs.entropy(out=tmp_path / "run", **options)
    assert 0.5 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) / plan.disk < 2
    assert 0.75 < len(list(tmp_path.rglob("*"))) / plan.files < 1.25


def test_a_small_run_stays_under_its_planned_peak_and_is_not_far_under(tmp_path):
    np.save(tmp_path / "labels.npy", np.random.default_rng(0).integers(0, 4, (2600, 300), np.uint8))
    script = """
import concap_scale as cs
from testkit.plans import plan as launch_plan
options = dict(labels="labels.npy", solver="exact", workers=1, device="cpu")
print(launch_plan(**options).peak_memory)
cs.entropy(**options)
print(next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    planned, peak = map(int, subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split())
    assert planned / 2.5 < peak <= planned


class Photographs:
    """130,000 images that are made when they are read."""

    shape, dtype = (130_000, 3, 224, 224), np.dtype("u1")

    def __getitem__(self, rows):
        return np.random.default_rng(0).integers(0, 256, (rows.stop - rows.start, *self.shape[1:]), np.uint8)


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 100))


def flags_of_the_command(text):
    return shlex.split(re.search("concap run (.*)", text)[1])


def test_a_job_that_does_not_fit_gets_its_table_and_advice_that_fits(concap, monkeypatch):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=30 * GB))
    job = ["plan", "--model", f"{__file__}:classifier", "--data", f"{__file__}:Photographs", "--device", "cuda"]
    status, table, message = concap(*job, "--workers", 4, "--memory", "2GB")
    assert status == 2
    assert re.search(r"^points .* 19.6 GB", table, re.MULTILINE)
    assert re.search("With --eval-points 8000 --tol 0.01 --no-keep-concepts --memory .* it would take", table)
    assert "The space goes to: concepts 7.83 TB" in message
    for text in (table, message):
        advice = flags_of_the_command(text)
        assert {"--no-keep-concepts", "--eval-points"} <= set(advice)
        assert concap("plan", *advice)[0] == 0
    assert json.loads(concap(*job, "--workers", 4, "--json")[1])["memory"] == 4 * MEMORY_PER_GPU


@given(
    n=st.integers(10, 3_000_000),
    features=st.integers(1, 200_000),
    outputs=st.integers(2, 1000),
    solver=st.sampled_from(["auto", "exact"]),
)
def test_advice_taken_whole_fits(n, features, outputs, solver):
    plan = plan_for(n, outputs, features, GB, solver=solver)
    with mock.patch.object(Disk, "of", return_value=Disk(Path(), 20 * GB, 50_000)):
        if (error := find_refusal(plan, Path("absent"))) is None:
            return
        advice = re.search("It fits with (.*), and would", str(error))[1]
        flags = dict(re.findall(r"--([a-z-]+) ?([\w.]*)", advice))
        n = int(flags.get("samples", n))
        problem = replace(plan.problem, n_concepts=n, n_points=min(n, int(flags.get("eval-points", n))))
        problem = replace(problem, keep_concepts="no-keep-concepts" not in flags)
        budget = Budget(Topology("cpu", 2, Resources(flags.get("memory", GB)).memory), None, plan.budget.resident)
        request = Request(flags.get("solver", solver), flags.get("similarity", "auto"))
        advised = Planner(problem, choose_blocks(problem, budget), budget, request).plan()
        assert find_refusal(advised, Path("absent")) is None


def test_too_few_inodes_are_refused_and_a_million_points_need_few():
    plan = plan_for(1_000_000, memory=100 * GB, similarity="implicit")
    assert plan.stages["labels"].files < 6000
    with mock.patch.object(Disk, "of", return_value=Disk(Path(), 10**15, 2000)):
        assert f"makes {plan.files:,} files and folders, and . has 2,000 inodes free" in str(
            find_refusal(plan, Path("absent"))
        )


def imagenet(**changes):
    sizes = {"parameter_bytes": 10**8, "activation_bytes": 10**8, "scaling": Scaling("uint8", 1, 0, None, None)}
    sizes |= {"forward_flops": 8 * GB, "backward_flops": 8 * GB, "operations": 180}
    problem = Problem("model", 1_281_167, 1_281_167, sample_shape=(3, 224, 224), has_targets=True)
    problem = problem.with_outputs(1000, 3 * 224 * 224, **sizes | changes)
    budget = Budget(gpu_topology(8, 8 * MEMORY_PER_GPU))
    return Planner(problem, choose_blocks(problem, budget), budget, Request()).plan()


def test_imagenet_is_planned_by_its_flops_and_the_plan_says_that_the_sample_is_beyond_the_checks():
    whole, sampled = imagenet(), imagenet(n_points=8000, keep_concepts=False)
    at_the_peak_rate = 1_281_167 * 999 * (8 * GB + 2 * 8000 * 150_528) / 8 / 67e12
    assert at_the_peak_rate < sampled.seconds < 4 * at_the_peak_rate
    assert imagenet(n_points=8000, keep_concepts=False, operations=1800).seconds > 1.1 * sampled.seconds
    assert sampled.blocks.model * sampled.blocks.copies >= 32
    assert sampled.files < 150_000 and whole.files < 500_000
    assert whole.notes == []
    assert "1 in 160, beyond the range that was checked" in sampled.notes[0]


@given(
    n=st.integers(4000, 3_000_000),
    m=st.integers(100, 3_000_000),
    outputs=st.sampled_from([1, 10, 1000]),
    flops=st.sampled_from([10**6, 10**9]),
    gpus=st.sampled_from([0, 1, 8]),
    keep_concepts=st.booleans(),
    layer=st.sampled_from([None, "middle"]),
    route=st.sampled_from(["implicit", "tiles"]),
)
def test_every_stage_has_a_checkpoint_in_five_minutes(n, m, outputs, flops, gpus, keep_concepts, layer, route):
    sizes = {"forward_flops": flops, "backward_flops": flops, "operations": 50, "activation_bytes": flops // 100}
    problem = Problem("model", n, min(n, m), sample_shape=(784,), keep_concepts=keep_concepts, layer=layer, **sizes)
    problem = problem.with_outputs(outputs, 784)
    budget = Budget(gpu_topology(gpus, 256 * GB) if gpus else Topology("cpu", 16, 256 * GB))
    plan = Planner(problem, choose_blocks(problem, budget), budget, Request(similarity=route)).plan()
    for stage in plan.stages.values():  # Only a stage of months may have too many blocks to be split further.
        assert stage.checkpoint_seconds <= 300 or stage.seconds * stage.allowance.at_once > 300 * MOST_BLOCKS / 2
    assert plan.blocks.band % plan.blocks.batch == plan.blocks.batch % plan.blocks.model == 0


@pytest.mark.parametrize(
    ("hours", "free", "given", "changed"),
    [
        (10**6, 10**16, [], []),
        (10**6, 10**13, [], ["keep_concepts"]),
        (30, 10**12, [], ["eval_points", "keep_concepts", "tol"]),
        (30, 10**12, ["tol"], ["eval_points", "keep_concepts"]),
        (6, 10**12, [], ["eval_points", "keep_concepts", "samples", "tol"]),
        (30, 10**11, [], ["eval_points", "keep_concepts", "samples", "tol"]),
        (0.1, 10**12, ["limit"], ["eval_points", "keep_concepts", "limit", "tol"]),
    ],
)
def test_a_time_limit_gives_up_no_more_than_it_must(hours, free, given, changed):
    with mock.patch.object(Disk, "of", return_value=Disk(Path(), free, 10**8)):
        found = fit_to_time(imagenet(), Path("absent"), 3600 * hours, given)
        assert sorted(name for name, value in found.changes.items() if value is not None) == changed
        assert find_refusal(found.plan, Path("absent")) is None
    assert found.plan.seconds <= 3600 * hours
    if "eval_points" in changed:
        assert max(found.plan.seconds / 3600 / hours, found.plan.disk / free) > 0.8


def test_a_time_limit_that_nothing_fits_or_that_has_no_unit_is_refused(tmp_path):
    with pytest.raises(cs.InputError, match=r"No settings bring the job within 1\.0 s"):
        fit_to_time(plan_for(5000), tmp_path, 1, [])
    assert [check_seconds(limit) for limit in ("6h", "1.5 days", "90m", 20)] == [21_600, 129_600, 5400, 20]
    for limit in ("6", "h", "-1h", "soon", "4:00:00", "", 0):
        with pytest.raises(cs.InputError, match="--within takes"):
            check_seconds(limit)


def test_a_run_within_a_time_keeps_the_settings_that_were_first_chosen(concap, tmp_path, monkeypatch):
    files = runs.Files.make(tmp_path / "inputs")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(400, 4)).astype(np.float32))
    options = files.options(data=tmp_path / "x.npy", context=False)
    slow = Rates(flop=2e-4, count=0, implicit=0, tiled=0, codec=0, tangent=0)
    monkeypatch.setattr(Driver, "_calibrate", lambda *_, **__: slow)
    first = cs.capacity(out=tmp_path / "run", within="50m", **options)
    assert (first.n_concepts, first.n_points) == (400, 280)
    assert "To fit its time limit, the run was made with eval_points=280." in first.notes

    status, output, log = concap("run", *as_arguments(options), "--out", tmp_path / "run", "--within", "9d", "--json")
    assert (status, json.loads(output)["bits"]) == (0, first.bits)
    assert flags_of_the_command(log)[-2:] == ["--eval-points", "280"]
    status, output, _ = concap("plan", *as_arguments(options), "--within", "50m")
    assert "--eval-points" in flags_of_the_command(output)
    assert concap("plan", *flags_of_the_command(output))[0] == 0


def test_a_million_points_in_8_gb_keep_every_label_in_memory():
    problem = replace(plan_for(1_000_000).problem, n_points=8000, keep_concepts=False)
    budget = Budget(Topology("cpu", 2, 8 * GB), resident=GB // 2)
    solving = Planner(problem, choose_blocks(problem, budget), budget, Request(tol=0.01)).plan().stages["spectrum"]
    assert solving.allowance.cache_bytes >= 4 * GB
    assert solving.peak_memory <= 8 * GB
