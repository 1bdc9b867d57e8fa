"""A cluster whose workers come and go. They share this process, so that one starts in no time."""

import os
import threading
import time

import pytest
from distributed import Client, LocalCluster

import concap_scale as cs
from concap_scale.cluster import on_dask, scheduler
from concap_scale.cluster.pool import Pool
from concap_scale.settings import Resources
from concap_scale.stages.jobs import Allowance, Job
from testkit import naive
from tests.cluster.support import wait_for

LABELS = naive.smooth_labels(60, 40)


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(scheduler, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 20)
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield client


class Echo(Job):
    """Returns its item with the job's copy that ran it, of which each worker has one. It waits while `gate` is shut."""

    began, gate = threading.Event(), threading.Event()

    def __call__(self, item):
        self.began.set()
        assert self.gate.wait(60)
        return [(item, vars(self).setdefault("copy", os.urandom(8)))]


@pytest.fixture
def job(client):
    Echo.began.clear()
    Echo.gate.set()
    with Pool(Resources(client=client)) as pool, pool.install(Echo(Allowance())) as job:
        yield job
        Echo.gate.set()


def scale(cluster, count):
    cluster.scale(count)
    wait_for(lambda: len(cluster.workers) == len(cluster.scheduler.workers) == len(cluster.scheduler.running) == count)


def adapt(cluster):
    cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=2)


def replace_the_worker(cluster):
    """Close the only worker with whatever it runs or holds, as its time limit would, and then start another."""
    (worker,) = cluster.workers.values()
    cluster.sync(worker.close, executor_wait=False)
    scale(cluster, 0)
    Echo.gate.set()
    scale(cluster, 1)


def owners(partials):
    return dict(pair for partial in partials for pair in partial)


def test_a_run_wakes_a_cluster_that_scales_from_zero_and_again_after_each_stage(cluster, client, tmp_path):
    stages = set()

    def wait_until_empty(event):
        if event.stage not in stages and event.done == event.total:
            stages.add(event.stage)
            wait_for(lambda: not cluster.scheduler.workers or cluster.scheduler.tasks)

    adapt(cluster)
    result = cs.entropy(labels=LABELS, out=tmp_path / "run", client=client, device="cpu", progress=wait_until_empty)
    assert "workers" in stages and result.bits == pytest.approx(naive.capacity(LABELS), abs=1e-9)
    wait_for(lambda: not cluster.scheduler.workers, seconds=20)  # nothing of ours holds it up


def test_every_way_to_run_a_job_wakes_the_cluster(cluster, job):
    adapt(cluster)
    for run in (
        lambda: job.on_each_worker(0).values(),
        lambda: job.spread([0]),
        lambda: dict(job.map([0], 1)).values(),
    ):
        wait_for(lambda: not cluster.scheduler.workers)
        assert list(owners(run())) == [0]


def test_an_adaptive_cluster_keeps_its_worker_during_a_long_check(cluster, job):
    first = []

    def open_later():
        Echo.began.wait(60)
        first.extend(cluster.scheduler.workers)
        time.sleep(0.6)
        Echo.gate.set()

    adapt(cluster)
    Echo.gate.clear()
    threading.Thread(target=open_later).start()
    ((name, answer),) = job.on_each_worker(0).items()
    assert name.endswith(first[0]) and list(owners([answer])) == [0]


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_pass_outlives_the_only_worker(cluster, job, has_finished):
    scale(cluster, 1)
    if not has_finished:
        Echo.gate.clear()
    partials = job.spread(range(3))
    assert Echo.began.wait(60)
    if has_finished:
        wait_for(lambda: [task.state for task in cluster.scheduler.tasks.values()] == ["memory"])
    replace_the_worker(cluster)
    assert [task.state for task in cluster.scheduler.tasks.values()] == ["no-worker"]
    assert sorted(owners(partials)) == [0, 1, 2]


@pytest.mark.parametrize("external", [True, False])
def test_a_check_is_repeated_on_the_next_worker_unless_the_cluster_is_our_own(cluster, client, external):
    def replace_later():
        Echo.began.wait(60)
        replace_the_worker(cluster)

    scale(cluster, 1)
    Echo.began.clear()
    Echo.gate.clear()
    replacing = threading.Thread(target=replace_later)
    with on_dask.install_on_dask(client, Echo(Allowance()), None, set(), external) as job:
        replacing.start()
        (answer,) = job.on_each_worker(0).values()
        replacing.join()
    assert isinstance(answer, list if external else OSError)


def test_items_move_only_to_a_worker_that_joins_or_from_one_that_leaves(cluster, job):
    scale(cluster, 1)
    alone = owners(job.spread(range(6)))
    scale(cluster, 2)
    shared = owners(job.spread(range(6)))
    assert len(shared.items() & alone.items()) == 3 and owners(job.spread(range(6))) == shared
    scale(cluster, 1)
    assert len(set(owners(job.spread(range(6))).values())) == 1
    scale(cluster, 2)
    assert len(owners(job.spread(range(6))).items() & shared.items()) == 3


def test_a_cluster_that_gets_no_worker_is_refused(client, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(scheduler, "NOTICE_SECONDS", 0)
    with (
        pytest.warns(cs.ConcapWarning, match="The run waits up to") as caught,
        pytest.raises(cs.InputError, match="The cluster has no workers"),
    ):
        cs.entropy(labels=LABELS, out=tmp_path / "run", client=client)
    assert len(caught) == 1
