"""The clusters that we start: threads in this process, and a real LocalCUDACluster."""

import asyncio
import contextlib
import gc
import importlib.util
import json
import os
import re
import signal
import socket
import ssl
import sys
import threading
from datetime import timedelta

import numpy as np
import psutil
import pytest
import threadpoolctl
import tornado.locks
from distributed import Client, Security

import concap_scale as cs
from concap_scale.cluster import clients, pool
from concap_scale.cluster.clients import choose_cores, cuda_cluster
from concap_scale.cluster.pool import Pool
from concap_scale.cluster.scheduler import list_workers
from concap_scale.doctor import examine_workers
from concap_scale.settings import Resources
from concap_scale.stages.jobs import Allowance, Job
from testkit import naive
from tests.cluster.support import (
    ROUTES,
    assert_on_loopback,
    assert_same_run,
    listeners,
    python,
    settings,
    without_a_gpu,
)

needs_dask_cuda = pytest.mark.skipif(not importlib.util.find_spec("dask_cuda"), reason="needs Dask-CUDA")
LABELS = naive.smooth_labels(300, 40)


class Idle(Job):
    def __call__(self, _):
        return {info["num_threads"] for info in threadpoolctl.threadpool_info() if info["user_api"] == "blas"}


def test_threads_give_the_same_run_open_no_port_and_leave_no_trace(problem, alone, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "SMALL_SECONDS", 0)  # so that no job counts as small
    with threadpoolctl.threadpool_limits(2):
        before, seen, blas = settings(), set(), set()

        def look(event):
            if event.stage == "labels" and event.done == 1:
                seen.update(listeners(psutil.Process()) - before["listeners"])
                blas.update(Idle(Allowance())(0))

        assert_same_run(problem.run(tmp_path / "run", device="cpu", workers=3, progress=look), alone["tiles"])
        assert not seen and blas == {1} and settings() == before


class Meeting(Job):
    """No task ends until three have begun."""

    barrier = threading.Barrier(3, timeout=30)

    def __call__(self, item):
        self.barrier.wait()
        if isinstance(item, Exception):
            raise item
        return [item]


@pytest.mark.parametrize("on_dask", [False, True])
def test_a_worker_runs_its_items_at_once_and_returns_their_sum_or_their_error(on_dask):
    with contextlib.ExitStack() as stack:
        options = {"processes": False, "n_workers": 1, "threads_per_worker": 3, "dashboard_address": "127.0.0.1:0"}
        client = stack.enter_context(Client(set_as_default=False, **options)) if on_dask else None
        pool = stack.enter_context(Pool(Resources(device="cpu", workers=3, client=client)))
        with pool.install(Meeting(Allowance())) as job:
            assert list(job.spread(range(6))) == [[0, 1, 2, 3, 4, 5]]
            assert dict(job.map(range(6), at_once=3)) == {item: [item] for item in range(6)}
            for error in (OSError("expected"), KeyError("unexpected")):
                with pytest.raises(type(error), match="expected"):
                    list(job.spread([0, error, 2]))


def test_closing_during_a_heartbeat_logs_nothing(capfd, monkeypatch):
    monkeypatch.setattr(clients, "is_installed", lambda _: False)
    beating = threading.Event()

    async def slow_reply(**_):
        beating.set()
        await asyncio.sleep(1)

    with cuda_cluster(["0"]) as client:
        client.cluster.scheduler.handlers["heartbeat_worker"] = slow_reply
        assert beating.wait(30)
    assert "heartbeat" not in capfd.readouterr().err


def test_a_stream_timer_that_expires_unread_logs_nothing_but_other_lost_errors_do(caplog, monkeypatch):
    monkeypatch.setattr(clients, "is_installed", lambda _: False)

    async def leave_unread():
        tornado.locks.Event().wait(timedelta(milliseconds=1))  # as Dask's batched streams wait
        asyncio.get_running_loop().create_future().set_exception(KeyError("lost"))
        await asyncio.sleep(0.05)

    with cuda_cluster(["0"]) as client:
        client.sync(leave_unread)
    gc.collect()
    assert [record.exc_info[0] for record in caplog.records if record.name == "asyncio"] == [KeyError]


def test_jobs_that_overlap_give_blas_its_threads_back():
    with threadpoolctl.threadpool_limits(2, "blas"), Pool(Resources(device="cpu", workers=1)) as pool:
        with contextlib.ExitStack() as first:
            assert list(first.enter_context(pool.install(Idle(Allowance()))).spread([0])) == [{1}]
            with pool.install(Idle(Allowance())) as second:
                assert list(second.spread([0])) == [{1}]
                first.close()
                assert list(second.spread([0])) == [{1}]
        assert Idle(Allowance())(0) == {2}


@without_a_gpu
def test_cuda_without_a_gpu_is_refused_before_anything_is_written(problem, tmp_path):
    with pytest.raises(cs.InputError, match="--device cuda cannot run here: no GPU is visible"):
        problem.run(tmp_path / "run", device="cuda")
    assert not list(tmp_path.iterdir())


@without_a_gpu
def test_visible_devices_are_read_as_cuda_reads_them_and_hidden_ones_leave_the_cpu(stub_gpus):
    expected = {
        "1, 0": ["1", "0"],
        "1,-1,0": ["1"],
        "0,2": ["0"],
        "1,1": ["1"],
        "GPU-stub-2,MIG-a": ["GPU-stub-2-d72c", "MIG-a"],
        "GPU-stub-1,GPU-stub-1-d72c": ["GPU-stub-1-d72c"],
        "GPU-stub": ["GPU-stub"],
        "": [],
        "NoDevFiles": [],
    }
    script = f"""
import json, os, concap_scale as cs
from concap_scale.cluster.node import visible_gpus
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
found = dict(unset=visible_gpus())
for os.environ["CUDA_VISIBLE_DEVICES"] in {list(expected)}:
    found[os.environ["CUDA_VISIBLE_DEVICES"]] = visible_gpus()
print(json.dumps([found, cs.entropy(matrix=[[1.0, 0], [0, 1]]).bits]))
"""
    done = python("-c", script, env=stub_gpus)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [{"unset": ["0", "1"]} | expected, pytest.approx(1)]


@without_a_gpu
@needs_dask_cuda
def test_a_script_needs_no_guard_and_a_gpu_without_a_context_stops_the_run(stub_gpus, tmp_path):
    (tmp_path / "script.py").write_text("""
import os, concap_scale as cs
from concap_scale.cluster import pool
pool.SMALL_SECONDS = 0
print("began", flush=True)
try:
    cs.entropy(labels=[[0, 1], [1, 1]], out="run", workers=1, memory="8GB")
except cs.InputError as error:
    print(error)
print(os.getpid())
""")
    done = python("script.py", env=stub_gpus | {"CUDA_VISIBLE_DEVICES": "1,0"}, cwd=tmp_path)
    began, refusal, driver = done.stdout.splitlines()
    assert (began, done.returncode) == ("began", 0)
    touched = set(re.findall(r"cuInit in process (\d+) with devices (\S+)", done.stderr))
    assert [(process != driver, devices) for process, devices in touched] == [(True, "1")]
    assert refusal.startswith("Worker 1 at tls://127.0.0.1:") and "no usable CUDA device" in refusal
    assert cs.open_run(tmp_path / "run").result is None


@without_a_gpu
@pytest.mark.parametrize("with_dask_cuda", [pytest.param(True, marks=needs_dask_cuda), False])
def test_a_worker_starts_by_a_short_uuid_in_a_mig_container_on_our_cores_and_off_our_stdout(stub_gpus, with_dask_cuda):
    script = f"""
import os
from distributed.diagnostics import nvml
from concap_scale.cluster import clients, node
clients.is_installed = lambda _: {with_dask_cuda}
os.sched_setaffinity(0, core := {{max(os.sched_getaffinity(0))}})
with clients.cuda_cluster(node.visible_gpus()) as client:
    look = lambda: (os.write(1, b"noise"), os.sched_getaffinity(0) == core, os.environ["CUDA_VISIBLE_DEVICES"])
    print(*client.submit(look).result())
print(nvml.NVML_STATE.name)
"""
    done = python("-c", script, env=stub_gpus | {"CUDA_VISIBLE_DEVICES": "GPU-stub-2", "STUB_MIG": "1"})
    assert done.stdout == "5 True GPU-stub-2-d72c\nUNINITIALIZED\n" and "noise" in done.stderr, done.stderr
    assert "NVMLError" not in done.stderr
    assert ("cuInit" in done.stderr) == with_dask_cuda  # it came as far as making the context


@without_a_gpu
def test_the_plan_has_the_memory_of_a_device_with_a_short_uuid_if_nvml_tells_it(stub_gpus):
    script = """
import os
from concap_scale.cluster import node
from concap_scale.settings import Resources
node.is_installed = lambda _: True
for os.environ["STUB_MIG"], os.environ["CUDA_VISIBLE_DEVICES"] in ("0", "GPU-stub-2"), ("1", "MIG-st"), ("1", "0"):
    print(node.local_topology(Resources()).device_memory)
"""
    done = python("-c", script, env=stub_gpus)
    assert done.stdout.split() == ["80000000000", "10000000000", "None"], done.stderr


@pytest.mark.parametrize(
    ("allowed", "cores"),
    [
        (range(64), range(32)),
        (range(31, 45), range(31, 45)),
        (range(40, 54), range(40, 54)),
        (range(20, 60), range(20, 32)),
    ],
)
def test_workers_keep_near_their_gpu_only_where_all_their_threads_fit(allowed, cores):
    assert choose_cores(near=set(range(32)), allowed=set(allowed), wanted=12) == set(cores)


@pytest.mark.parametrize("with_dask_cuda", [pytest.param(True, marks=needs_dask_cuda), False])
def test_only_our_own_client_reaches_a_cluster_that_we_start(monkeypatch, with_dask_cuda):
    monkeypatch.setattr(clients, "is_installed", lambda _: with_dask_cuda)
    with cuda_cluster(["0"]) as client:
        assert type(client.cluster).__name__ == ("LocalCUDACluster" if with_dask_cuda else "LocalCluster")
        assert client.submit(abs, -1).result() == 1
        address = client.scheduler.address
        for target, security in ((address.replace("tls:", "tcp:"), None), (address, Security.temporary())):
            with pytest.raises(OSError):
                Client(target, security=security, timeout=1, set_as_default=False)
        # A stranger need not check who we are, so each server must ask for the stranger's certificate.
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        ((worker, facts),) = list_workers(client).items()
        for server in (address, worker, facts["nanny"]):
            plain = socket.create_connection(("127.0.0.1", int(server.rpartition(":")[2])), timeout=10)
            with contextlib.suppress(ssl.SSLError, ConnectionError), plain, trusting.wrap_socket(plain) as stranger:
                assert stranger.recv(1) == b""  # Dask would greet a client that it takes.


def test_one_gpu_needs_no_dask_cuda_and_its_worker_keeps_freed_memory(monkeypatch):
    def look(dask_worker):
        import resource

        def page_faults():
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            bytearray(100_000_000)
            return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

        first, second = page_faults(), page_faults()
        return (
            os.environ["CUDA_VISIBLE_DEVICES"],
            dask_worker.state.nthreads,
            second < first / 10,
            "dask_cuda" in sys.modules,
        )

    monkeypatch.setattr(clients, "is_installed", lambda _: False)
    before = settings()
    with cuda_cluster(["3"], threads=5) as client:
        assert list(client.run(look).values()) == [("3", 5, True, False)]
        assert_on_loopback(listeners(psutil.Process()) - before["listeners"], at_least=3)
    assert settings() == before


@needs_dask_cuda
def test_a_cluster_that_fails_to_start_leaves_nothing_behind():
    before = settings()
    with pytest.raises(cs.ConcapError, match="did not start on the devices GPU-none"), cuda_cluster(["GPU-none"]):
        pass
    assert settings() == before


def emulate_a_gpu_without_int8():
    from concap_scale.kernels import cuda
    from tests.kernels.test_cuda_faults import NoInt8

    cuda.CupyDevice = NoInt8


@without_a_gpu
@needs_dask_cuda
class TestDaskCuda:
    """The workers find two GPUs through NVML. This process finds none."""

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, stub_gpus, alone):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_LIBRARY_PATH", stub_gpus["LD_LIBRARY_PATH"])
            before = settings()
            with contextlib.ExitStack() as stack:
                with pytest.warns(UserWarning, match="Cannot get CPU affinity"):
                    client = stack.enter_context(cuda_cluster(["0", "1"]))
                workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
                yield client
            assert settings() == before
            assert not any(worker.is_running() for worker in workers)

    def test_devices_rotate_and_every_argument_is_honoured(self, client):
        def look(dask_worker):
            facts = dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit, type(dask_worker.data)
            return os.environ["CUDA_VISIBLE_DEVICES"], *facts, signal.getsignal(signal.SIGINT) == signal.SIG_IGN

        assert sorted(client.run(look).values()) == [(order, 2, None, dict, True) for order in ("0,1", "1,0")]
        assert_on_loopback(listeners(psutil.Process()), at_least=6)

    @pytest.mark.parametrize("route", ROUTES)
    def test_it_carries_a_whole_run_on_the_cpu_backend(self, client, problem, alone, tmp_path, route):
        def tasks_done():
            return client.run(lambda dask_worker: dask_worker.state.executed_count)

        before = tasks_done()
        assert_same_run(problem.run(tmp_path / "run", route, client=client, device="cpu"), alone[route])
        assert all(count > before[worker] + 5 for worker, count in tasks_done().items())

    def test_the_doctor_names_each_gpu_that_fails(self, client):
        with Pool(Resources(client=client)) as pool:
            reports = examine_workers(pool)
        assert [(report.worker[:4], report.device, report.route) for report in reports] == [
            ("0 at", "cuda", None),
            ("1 at", "cuda", None),
        ]
        assert all("no usable CUDA device" in report.error for report in reports)

    def test_a_worker_killed_in_the_solver_comes_back(self, client, alone, tmp_path):
        victim, killed = min(client.run(os.getpid).values()), []

        def kill(event):
            if event.stage == "spectrum" and event.done and not killed:
                killed.append(os.kill(victim, signal.SIGKILL))

        labels = cs.open_run(alone["implicit"].path).array("labels")[:]
        options = {"similarity": "implicit", "solver": "lanczos", "tol": 0.01, "device": "cpu", "progress": kill}
        result = cs.entropy(labels=labels, out=tmp_path / "run", client=client, **options)
        assert killed and result.bits == pytest.approx(alone["implicit"].bits, abs=1e-6)
        client.wait_for_workers(2, timeout=120)
        assert victim not in client.run(os.getpid).values()
        assert sorted(worker["name"] for worker in list_workers(client).values()) == [0, 1]

    def test_a_step_down_on_an_emulated_gpu_reaches_the_user(self, client, problem, tmp_path):
        client.run(emulate_a_gpu_without_int8)
        with pytest.warns(cs.ConcapWarning, match=r"worker \d at .*, \d at .*stepped down from count int8") as caught:
            result = cs.entropy(labels=LABELS, out=tmp_path / "run", client=client, device="cuda")
        assert len(caught) == 1
        counts = cs.open_run(result.path).array("similarity")[:]
        np.testing.assert_array_equal(np.triu(counts), np.triu(naive.counts(LABELS)))
        assert result.bits == pytest.approx(naive.capacity(LABELS), abs=1e-9)

        few = {"limit": 40, "keep_concepts": False, "context": False, "memory": "16GB"}
        with pytest.warns(cs.ConcapWarning, match="stepped down|The model runs on the CPU"):
            light = problem.run(tmp_path / "light", client=client, device="cuda", **few)
        assert any("PyTorch" in note and "cannot use the GPU" in note for note in light.notes)
        assert light.bits == pytest.approx(problem.run(tmp_path / "cpu", device="cpu", **few).bits, abs=1e-6)
        client.run(lambda: setattr(sys.modules["concap_scale.stages.costs"], "LIGHT_MODEL_SECONDS", 0))
        with pytest.raises(cs.InputError, match=r"Worker \d at .*: PyTorch .* cannot use the GPU"):
            problem.run(tmp_path / "model", client=client, device="cuda", memory="16GB")
