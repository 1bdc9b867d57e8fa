"""Tiny runs with several blocks in every stage, and the things that happen to them."""

import contextlib
import ctypes
import functools
import logging
import os
import resource
import shutil
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import concap_scale as cs
from concap_scale.runs.driver import Driver, resume_run
from concap_scale.runs.verify import find_faults
from concap_scale.settings import settings_of
from concap_scale.stages import open_store, store_at
from concap_scale.store.manifest import Blocks

BLOCKS = Blocks(points=32, model=4, batch=8, band=16, stripe=32, tile=16)
N = 40  # 2 blocks of points, 5 of concepts, 3 of labels and 6 tiles
FAST = {"workers": 1, "device": "cpu"}
CONTEXT = {"exact-influence/logarithm", "exact-influence/result", "exact-split0/result", "exact-split1/result"}
MODEL = """import torch
def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.ReLU(), torch.nn.Linear(12, 3))
"""


@dataclass(frozen=True)
class Files:
    """A model, its weights, and points with their targets."""

    folder: Path

    @classmethod
    def make(cls, folder):
        import torch

        folder.mkdir(exist_ok=True)
        files, rng = cls(folder), np.random.default_rng(0)
        (folder / "model.py").write_text(MODEL)
        shapes = {"0.weight": (12, 4), "0.bias": (12,), "2.weight": (3, 12), "2.bias": (3,)}
        torch.save({key: torch.tensor(rng.normal(size=shape)) for key, shape in shapes.items()}, folder / "weights.pt")
        points = rng.normal(size=(N, 4)).astype(np.float32)
        np.save(folder / "x.npy", points)
        np.save(folder / "y.npy", (files.module()(torch.from_numpy(points)).argmax(dim=1)).numpy())
        return files

    def module(self):
        import torch

        exec(MODEL, names := {})
        module = names["build"]()
        module.load_state_dict(torch.load(self.folder / "weights.pt"))
        return module

    @property
    def points(self):
        return np.load(self.folder / "x.npy")

    @property
    def targets(self):
        return self.folder / "y.npy"

    def options(self, **changes):
        files = {"weights": self.folder / "weights.pt", "data": self.folder / "x.npy"}
        return {"model": f"{self.folder}/model.py:build", **files, **FAST} | changes


def create(out, blocks=BLOCKS, **options):
    """A run with its inputs frozen and nothing computed."""
    with Driver(*settings_of(FAST | options)) as driver:
        store = driver.open(out)
        driver.prepare(store_at(store.path, replace(store.manifest, blocks=blocks)))
    return out


def finished(out, blocks=BLOCKS, **options):
    cs.resume(create(out, blocks, **options))
    return out


def interrupt(run, stage, done, **options):
    """Resume, and press Ctrl-C when `done` units of `stage` are. With one worker, at most one more finishes."""

    def watch(event):
        if event.stage == stage and event.done >= done:
            raise KeyboardInterrupt

    try:
        cs.resume(run, progress=watch, **options)
    except KeyboardInterrupt:
        return run
    raise AssertionError(f"the run never came to {stage} {done}")


def faults(run):
    return sorted(fault.file for fault in find_faults(open_store(run)))


def repair(run):
    return resume_run(open_store(run), None, None, {}, list(find_faults(open_store(run))))


def markers(run):
    return {f"{path.parent.parent.name} {path.name}" for path in run.glob("finished/*/c/*")}


def contents(run, *, journal=True):
    files = (path for path in run.rglob("*") if path.is_file() and (journal or "control" not in path.parts))
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in files}


def chunks(run):
    """Of the blocks, that is, without spectra and metadata."""
    return {name: data for name, data in contents(run).items() if "/c/" in name and not name.startswith("spectrum")}


def flip(path, at=None, bit=1):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= bit
    path.write_bytes(data)


HARMS = {
    "deleted": Path.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: path.write_bytes(b""),
    "flipped": flip,
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),  # as a power cut can leave it
}


@contextlib.contextmanager
def listening(on_line):
    """Calls `on_line` on the thread that begins a block ("labels 2") or saves a record ("exact/result")."""
    logger, handler = logging.getLogger("concap_scale.store"), logging.Handler()
    handler.handle = lambda record: on_line(record.getMessage().partition(" ")[2])
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def work():
    lines = []
    with listening(lines.append):
        yield lines


# The rest is for `testkit.forks.Command(around=...)`, and runs in the command's own process.

NOT_PERMITTED = 77


def _at(line, action):
    return listening(lambda seen: action() if seen == line else None)


def signalled(run, line, number):
    """The block that is in flight goes on only once its driver has let go of the run."""

    def signal_and_wait():
        os.kill(os.getpid(), number)
        while (run / "control" / "staging").exists():
            time.sleep(0.01)

    return _at(line, signal_and_wait)


def suspended(line):
    return _at(line, lambda: os.kill(os.getpid(), signal.SIGSTOP))


def _mount(source, target, kind, flags, options=None):
    arguments = [value and os.fsencode(value) for value in (source, target, kind)]
    if ctypes.CDLL(None).mount(*arguments, ctypes.c_ulong(flags), options):
        os._exit(NOT_PERMITTED)


def _private_mounts():
    new_namespace, recursive, private = 0x20000, 1 << 14, 1 << 18
    if not hasattr(libc := ctypes.CDLL(None), "unshare") or libc.unshare(new_namespace):
        os._exit(NOT_PERMITTED)
    _mount(None, "/", None, recursive | private)


def _fill(disk):
    with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@contextlib.contextmanager
def on_a_disk_that_fills(run, line):
    """The run moves to a tmpfs that only this process sees, and back again afterwards."""
    _private_mounts()
    outside = Path(shutil.move(run, run.parent.with_name("outside")))
    _mount("none", run.parent, "tmpfs", 0, b"size=16m")
    shutil.move(outside, run)
    try:
        with _at(line, functools.partial(_fill, run.parent)):
            yield
    finally:
        shutil.copytree(run, outside)


def with_files_limited(run, line):
    return _at(line, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16)))


def mounted_read_only(run):
    read_only, remount, bind = 1, 32, 4096
    _private_mounts()
    _mount(run, run, None, bind)
    _mount(None, run, None, remount | bind | read_only)
    return contextlib.nullcontext()


def without_write_permission(run):
    """Root gives up its capabilities, since they override permissions."""
    for path in [run, *run.rglob("*")]:
        path.chmod(0o555)
    if os.geteuid() == 0 and ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()):
        os._exit(NOT_PERMITTED)
    return contextlib.nullcontext()
