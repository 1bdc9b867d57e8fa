"""Calls from several threads leave the process as it was."""

import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (It has a BLAS of its own.)
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import concap_scale as cs
from concap_scale.borrowed import blas_threads
from tests.store.runs import FAST, Files


@pytest.fixture
def files(tmp_path):
    return Files.make(tmp_path)


def blas():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def state():
    others = [thread for thread in threading.enumerate() if thread.name.startswith("concap")]
    return blas(), torch.get_num_threads(), warnings.showwarning, warnings._showwarnmsg_impl, others


def test_overlapping_limits_on_blas_end_in_any_order_and_on_any_thread():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        first, second = blas_threads(1), blas_threads(8)
        first.__enter__()
        other.submit(second.__enter__).result()
        assert blas() == {1}
        first.__exit__(None, None, None)
        assert blas() == {2}
        other.submit(second.__exit__, None, None, None).result()
        assert blas() == {2}


@pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
def test_overlapping_trackers_give_back_the_threads_and_the_warnings(files):
    together, points = threading.Barrier(3), files.points

    def measure(model):
        def meet(event):
            if (event.stage, event.done) == ("labels", 0):
                together.wait(60)

        tracker = cs.Tracker(points, progress=meet, targets=files.targets, **FAST)
        return tracker.measure(model).bits

    alone = cs.capacity(files.module(), points, **FAST).bits
    with threadpool_limits(2, "blas"):
        before, filters = state()[:-1], list(warnings.filters)
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(measure, [files.module() for _ in range(3)])) == [alone] * 3
        deadline = time.monotonic() + 30
        while state()[-1] and time.monotonic() < deadline:
            time.sleep(0.05)
        assert state() == (*before, [])
        assert warnings.filters == filters


def test_a_tracker_on_another_thread_never_rewinds_or_seeds_the_training(files):
    model, points, drawn = files.module(), files.points, []
    torch.manual_seed(7)
    with ThreadPoolExecutor(1) as background:
        measured = background.submit(cs.Tracker(points, **FAST).measure, model)
        while not measured.done():
            drawn.append(torch.rand(()).item())
            time.sleep(0.001)
    drawn.append(torch.rand(()).item())
    assert measured.result().bits > 0
    torch.manual_seed(7)
    np.testing.assert_array_equal(drawn, [torch.rand(()).item() for _ in drawn])


def test_a_model_that_draws_leaves_the_generators_alone_beside_an_idle_thread(files, only_own_threads):
    model, points = files.module(), files.points
    model.register_forward_hook(lambda _, __, logits: logits + 0 * torch.rand(()))
    with ThreadPoolExecutor(1) as idle:
        idle.submit(time.sleep, 0).result()
        time.sleep(0.2)  # It goes back to waiting.
        before = torch.get_rng_state()
        cs.capacity(model, points, **FAST)
        assert torch.equal(torch.get_rng_state(), before)


def test_a_loader_on_a_daemon_thread_is_not_rewound(files, only_own_threads):
    model, points, drawn, done = files.module(), files.points, [], threading.Event()

    def prefetch():
        while not done.wait(0.001):
            drawn.extend(random.random() for _ in range(3000))

    thread = threading.Thread(target=prefetch, daemon=True)
    thread.start()
    cs.capacity(model, points, **FAST)
    done.set()
    thread.join()
    assert drawn and random.random() not in drawn
