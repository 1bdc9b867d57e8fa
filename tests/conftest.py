import gc
import os

import pytest
from hypothesis import settings

from testkit import libraries

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
libraries.remember_searches()
os.environ["SLURM_CONF"] = os.devnull  # SLURM's own programs then fail at once, and look for no cluster.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import stays to the end, so the garbage collector need not walk it over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def concap(monkeypatch, capsys):
    """Runs the command in this process. Returns its exit status, stdout and stderr."""
    import signal
    import warnings

    from concap_scale import cli

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["concap", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with warnings.catch_warnings(), pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def only_own_threads(monkeypatch):
    """Hides the threads that earlier tests have left at work, beside which a call does not put the generators back."""
    import threading

    listed = threading.enumerate
    earlier = set(listed()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: [thread for thread in listed() if thread not in earlier])
