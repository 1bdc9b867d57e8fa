"""Forks, threads and signals."""

import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import concap_scale as cs
from testkit import naive
from tests.cluster.support import settings

LABELS = naive.smooth_labels(60, 40)


def measure(**options):
    return cs.entropy(labels=LABELS, device="cpu", workers=1, **options).bits


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_call_in_a_forked_child_gives_the_parents_value():
    expected = measure()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(measure() != expected))
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0


def test_calls_that_overlap_in_threads_leave_every_setting_as_it_was():
    expected, before = measure(), settings()
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def overlapping(began, goes_on):
        def progress(event):
            if event.stage == "similarity":  # its threads have started
                began.set()
                assert goes_on.wait(60)

        return measure(progress=progress)

    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(overlapping, first_began, second_began)
        assert first_began.wait(60)
        second = threads.submit(overlapping, second_began, first_ended)
        assert first.result() == expected
        first_ended.set()
        assert second.result() == expected
    assert settings() == before


def test_a_driver_that_cannot_run_its_signal_handler_is_killed():
    script = """
import ctypes, os, signal, time
from concap_scale.cli import watchdog
watchdog.STOP_SECONDS = 1
signal.signal(signal.SIGTERM, lambda *_: None)
with watchdog.killed_if_slow_to_stop(signal.SIGTERM):
    if not os.fork():
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    time.sleep(1.5)
    print("a child's signal is its own", flush=True)
    ctypes.PyDLL(None).system(b"kill -TERM %d; exec sleep 20 >&-" % os.getpid())  # it holds the GIL, as LAPACK does
"""
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "a child's signal is its own\n")
