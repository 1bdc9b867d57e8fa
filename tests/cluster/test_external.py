"""A separate `dask scheduler` with two `dask worker` processes, on loopback."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client

import concap_scale as cs
from concap_scale.cluster import clients, scheduler
from concap_scale.cluster.on_dask import JobPlugin
from concap_scale.cluster.pool import Pool
from concap_scale.settings import Resources
from concap_scale.stages import open_store
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_operators import Crew
from concap_scale.stages.stage2_stripes import Implicit, Stripes
from concap_scale.stages.stage2_tiles import LabelView
from testkit import naive
from tests.cluster.support import (
    NETWORK,
    ODD_NAME,
    OPTIONS,
    ROUTES,
    assert_on_loopback,
    assert_same_run,
    listeners,
    wait_for,
    without_a_gpu,
)

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
LABELS = [[0, 1, 1], [1, 1, 0]]


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.file, self.workers = folder, folder / "scheduler.json", []

    def start(self, role, *options):
        command = [sys.executable, "-m", "dask", role, "--scheduler-file", self.file, *LOOPBACK, *options]
        with (self.folder / f"{role}.log").open("a") as log:
            process = psutil.Popen(command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)
        self.callback(stop, process)
        return process

    def ready(self):
        """With a scheduler and two workers, whatever an earlier test killed."""
        if not self.file.exists():
            self.scheduler = self.start("scheduler", "--port", "0")
            wait_for(lambda: self.file.exists() and self.file.read_text().endswith("}"))
            self.address = json.loads(self.file.read_text())["address"]
            self.client = Client(self.address, set_as_default=False)
            self.callback(self.client.close)
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < 2:
            self.workers.append(self.start("worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "4GB"))
        self.client.wait_for_workers(2, timeout=120)
        return self

    def jobs(self):
        held = self.client.run(lambda dask_worker: [name for name in dask_worker.plugins if "concap" in name])
        return {name for names in held.values() for name in names}


def stop(process):
    if process.poll() is None:
        process.kill()
    process.wait()


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


@pytest.fixture
def cluster(processes):
    return processes.ready()


@pytest.mark.parametrize(("route", "given_as"), [*zip(ROUTES, ["address", "file"], strict=True)])
def test_two_workers_give_the_run_of_one_process(cluster, problem, alone, tmp_path, route, given_as):
    def tasks_done():
        return cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)

    before = tasks_done()
    result = problem.run(tmp_path / ODD_NAME, route, scheduler=getattr(cluster, given_as), device="cpu")
    assert_same_run(result, alone[route])
    assert all(count > before[worker] + 5 for worker, count in tasks_done().items())
    assert_on_loopback(listeners(cluster.scheduler, *cluster.workers), at_least=3)


def test_a_plan_is_calibrated_on_a_worker(cluster, problem, tmp_path, concap):
    status, output, _ = concap("plan", *problem.arguments(tmp_path / "run"), "--scheduler", cluster.address, "--json")
    assert (status, json.loads(output)["calibrated"]) == (0, True)


def test_a_users_client_takes_a_model_in_memory_and_stays_open(cluster, problem, alone, tmp_path):
    exec(NETWORK, namespace := {})
    options = OPTIONS | {"similarity": "tiles", "device": "cpu", "client": cluster.client}
    assert_same_run(cs.capacity(namespace["build"](), problem.data, tmp_path / "run", **options), alone["tiles"])
    assert cluster.client.submit(abs, -1).result() == 1 and not cluster.jobs()


def test_repeated_calls_leave_no_threads_behind(cluster, tmp_path):
    def call(name):
        labels = naive.smooth_labels(60, 40)
        cs.entropy(labels=labels, out=tmp_path / name, scheduler=cluster.address, device="cpu")

    def new_threads():
        return [thread.name for thread in threading.enumerate() if thread not in before]

    call("first")  # Dask starts some threads once, for the whole process.
    before = set(threading.enumerate())
    for name in "abc":
        call(name)
    with contextlib.suppress(AssertionError):  # A thread that was told to stop may need a moment.
        wait_for(lambda: not new_threads(), seconds=20)
    assert new_threads() == []


def test_a_killed_drivers_job_is_removed_and_a_living_ones_is_not(cluster):
    with Pool(Resources(client=cluster.client)) as living, living.install(Job(Allowance())):
        kept = cluster.jobs()
        with Client(cluster.address, set_as_default=False) as gone:
            gone.register_plugin(JobPlugin(f"concap/{gone.id}/Job/0", None))
        assert len(cluster.jobs()) == 2

        def after_connecting():
            with clients.external_client(Resources(scheduler=cluster.address)):
                return cluster.jobs()

        wait_for(lambda: after_connecting() == kept, seconds=30)


def test_a_cluster_needs_out(cluster):
    with pytest.raises(cs.InputError, match="A cluster needs --out"):
        cs.entropy(labels=LABELS, scheduler=cluster.address)


@without_a_gpu
def test_cuda_on_workers_without_a_gpu_is_refused(cluster, tmp_path):
    with pytest.raises(cs.InputError, match=r"--device cuda, but worker tcp://\S+ has no GPU"):
        cs.entropy(labels=LABELS, out=tmp_path / "run", scheduler=cluster.address, device="cuda")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_run_that_workers_cannot_see_is_refused_and_kept(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # so the path below is another folder for each process, as on a local disk
    with pytest.raises(cs.InputError, match=r"Worker tcp://\S+ Cannot write to the run at /proc/self/cwd/run"):
        cs.entropy(labels=LABELS, out="/proc/self/cwd/run", scheduler=cluster.address, device="cpu")
    assert cs.resume(tmp_path / "run", scheduler=cluster.address, device="cpu").converged


@pytest.mark.parametrize("as_object", [False, True])
def test_a_model_that_one_worker_cannot_load_is_refused(cluster, problem, tmp_path, monkeypatch, as_object):
    name, folder = f"only_here_{as_object}", str(tmp_path)
    (tmp_path / f"{name}.py").write_text(NETWORK + "class Mine(nn.Sequential): pass")
    monkeypatch.syspath_prepend(folder)
    able, unable = scheduler.list_workers(cluster.client)
    cluster.client.run(lambda: sys.path.append(folder), workers=[able])
    model = (module := __import__(name)).Mine(module.build()) if as_object else f"{name}:build"
    with pytest.raises(cs.InputError, match=f"Worker {unable}: Cannot load the model.*No module named '{name}'"):
        cs.capacity(model, problem.data, tmp_path / "run", scheduler=cluster.address, device="cpu")
    assert not cluster.jobs()


def test_a_worker_with_another_version_is_refused(cluster, tmp_path):
    (info := tmp_path / "concap_scale-0.0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: concap-scale\nVersion: 0.0.1\n")
    folder, (_, odd) = str(tmp_path), scheduler.list_workers(cluster.client)
    cluster.client.run(lambda: sys.path.insert(0, folder), workers=[odd])
    try:
        with pytest.raises(cs.InputError, match=f"Worker {odd} has version 0.0.1 of concap-scale"):
            cs.entropy(labels=LABELS, out=tmp_path / "run", scheduler=cluster.address)
    finally:
        cluster.client.run(lambda: sys.path.remove(folder), workers=[odd])


def test_a_worker_that_joins_late_with_another_version_does_no_work(cluster, monkeypatch):
    with Pool(Resources(client=cluster.client)) as checked:
        assert checked.topology.workers == 2
        monkeypatch.setattr("concap_scale.cluster.on_dask.own_version", lambda: "0.0.1")
        with pytest.raises(cs.InputError, match=r"driver has 0\.0\.1"), checked.install(Job(Allowance())) as job:
            list(job.map([0], at_once=1))


class Where(Job):
    def __call__(self, _):
        return [os.getpid()]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("how", ["map", "spread"])
def test_a_worker_without_the_shared_folder_is_named_and_left_out(cluster, tmp_path, monkeypatch, how):
    (blind, _), (seeing, pid) = cluster.client.run(os.getpid).items()
    monkeypatch.chdir(cluster.folder)
    cluster.client.run(os.chdir, tmp_path, workers=[blind])  # so the path below is another folder for it
    try:
        with (
            pytest.warns(cs.ConcapWarning, match=f"Worker {blind} is left out of the run. Cannot write") as caught,
            Pool(Resources(client=cluster.client)) as pool,
            pool.install(Where(Allowance()), Path("/proc/self/cwd")) as job,
        ):
            results = job.spread(range(8)) if how == "spread" else dict(job.map(range(8), at_once=4)).values()
            assert [where for result in results for where in result] == [pid] * 8, seeing
    finally:
        cluster.client.run(os.chdir, cluster.folder, workers=[blind])
    assert len(caught) == 1 and not list(cluster.folder.glob("*.witness"))


def test_a_prefetched_product_is_computed_once_and_an_unwanted_one_is_dropped(cluster, alone, tmp_path):
    def tasks_done():
        return sum(cluster.client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    view = LabelView(open_store(alone["implicit"].path))
    first, second = np.random.default_rng(0).normal(size=(2, 1024, 3)).astype(np.float32)
    with (
        Pool(Resources(client=cluster.client)) as pool,
        Crew(Stripes(view.store, Allowance(at_once=2)), pool, tmp_path) as crew,
        Implicit(view, crew) as rho,
    ):
        expected = rho.multiply(first), rho.multiply(second)
        before = tasks_done()
        rho.prefetch(first)
        wait_for(lambda: tasks_done() == before + 2)
        np.testing.assert_array_equal(rho.multiply(first), expected[0])
        assert tasks_done() == before + 2
        rho.prefetch(first)
        np.testing.assert_array_equal(rho.multiply(second), expected[1])
        rho.prefetch(first)
    assert not list(tmp_path.iterdir()) and not cluster.jobs()


def test_the_peak_of_a_run_counts_its_workers(cluster, tmp_path):
    def resident():
        return psutil.Process().memory_info().rss

    result = cs.entropy(labels=np.eye(40, dtype=int), out=tmp_path / "run", client=cluster.client)
    assert result.peak_bytes == pytest.approx(resident() + sum(cluster.client.run(resident).values()), rel=0.1)


def test_a_model_whose_gradient_fails_on_the_workers_is_refused_before_any_stage(cluster, problem, tmp_path):
    (tmp_path / "forward_only.py").write_text(f"""{NETWORK}
import os

def unsupported(*_):
    if os.getpid() != {os.getpid()}:
        raise RuntimeError("no backward kernel")

def forward_only():
    network = build()
    network[1].register_full_backward_hook(unsupported)
    return network
""")
    model = f"{tmp_path / 'forward_only.py'}:forward_only"
    with pytest.raises(cs.InputError, match=r"Worker tcp://\S+ Cannot .* take its gradient .*no backward kernel"):
        cs.capacity(model, problem.data, tmp_path / "run", scheduler=cluster.address, device="cpu")


@pytest.mark.parametrize(
    ("gpus", "on_gpus", "message"),
    [([("a", "0"), None], False, "only 1 of the 2 workers"), ([("a", "0"), ("a", "0")], True, "2 workers share 1 GPU")],
)
def test_gpus_that_are_idle_or_shared_are_reported(gpus, on_gpus, message):
    with pytest.warns(cs.ConcapWarning, match=message):
        assert clients._check_gpus(gpus) == on_gpus


def test_what_is_not_a_cluster_is_refused(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_SECONDS", 0.2)
    (tmp_path / "empty.json").touch()
    closed = Client(cluster.address, set_as_default=False)
    closed.close()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for options, message in [
            ({"scheduler": f"tcp://127.0.0.1:{deaf.getsockname()[1]}"}, "No Dask scheduler answers"),
            ({"scheduler": tmp_path / "missing.json"}, "neither an address"),
            ({"scheduler": tmp_path / "empty.json"}, "holds no scheduler's address"),
            ({"client": cluster.address}, "takes a distributed.Client, not a str"),
            ({"client": closed}, "client is closed"),
        ]:
            with pytest.raises(cs.InputError, match=message):
                cs.entropy(labels=LABELS, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def killing(stage, *victims):
    def progress(event):
        if event.stage == stage and event.done == 2:
            for victim in victims:
                stop(victim)

    return progress


def test_a_run_outlives_a_worker_then_stops_cleanly_without_workers_or_scheduler(
    cluster, problem, alone, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("distributed.client"), "handlers", [caplog.handler])
    options = {"scheduler": cluster.address, "device": "cpu"}
    first, second = cluster.workers
    assert_same_run(problem.run(tmp_path / "a", progress=killing("labels", first), **options), alone["tiles"])
    assert first.poll() is not None

    monkeypatch.setattr(scheduler, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(clients, "CONNECT_SECONDS", 2)
    with Pool(Resources(**options)) as idle:
        assert idle.topology.workers == 1
        with pytest.raises(cs.ConcapError, match="No worker has been at work"):
            problem.run(tmp_path / "b", progress=killing("concepts", second), **options)
        assert_same_run(cs.resume(tmp_path / "b", device="cpu", workers=1), alone["tiles"])

        cluster.client.close()
        cluster.file.unlink()
        with pytest.raises(cs.ConcapError, match="scheduler was lost"), idle.install(Job(Allowance())) as job:
            stop(cluster.scheduler)
            list(job.map([0], at_once=1))
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
