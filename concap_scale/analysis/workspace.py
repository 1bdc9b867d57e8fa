"""The folder in which analyses keep their solvers' checkpoints and their answers."""

import contextlib
import functools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from concap_scale.errors import InputError
from concap_scale.pipeline.request import Request
from concap_scale.spectrum import Estimate, Step
from concap_scale.store import Damaged, Lease, Records, RunStore
from concap_scale.store.files import METADATA, PARTIAL, partial_name, read_document, remove_tree, write_group

MARKER = {"analysis": 1}
ANSWER = "answer"


def refuse_inside_runs(path: str | os.PathLike[str], stores: Sequence[RunStore]) -> None:
    for store in stores:
        if Path(path).expanduser().resolve().is_relative_to(store.path.resolve()):
            raise InputError(f"{path} is inside the run {store.path}, which is only read. Choose another place.")


def require_own_folder(out: str | os.PathLike[str], marker: dict[str, int]) -> Path:
    """Refuse a folder that is neither new, nor empty, nor one that was given `marker`."""
    if "://" in os.fspath(out):
        raise InputError(f"{out} is a URL, but an analysis needs a file system. Use a folder.")
    path = Path(out).expanduser().absolute()
    if not path.exists() or (path.is_dir() and all(child.suffix == PARTIAL for child in path.iterdir())):
        return path
    with contextlib.suppress(Damaged, NotADirectoryError):
        if marker.items() <= read_document(path).items():
            return path
    raise InputError(f"{path} holds something other than this kind of analysis. Choose a new or empty folder.")


class Workspace(contextlib.ExitStack):
    """Records are named by the content that they came from, so any analyses of any runs can share one folder.

    Nothing is created, and no lease is taken, until something has to be computed.
    """

    def __init__(self, path: str | os.PathLike[str], sources: Sequence[RunStore]) -> None:
        super().__init__()
        refuse_inside_runs(path, sources)
        self.path = require_own_folder(path, MARKER)
        self.staging = self.path / "control" / "staging"

    @functools.cached_property
    def _lease(self) -> Lease:
        try:
            if not (self.path / METADATA).exists():
                write_group(self.path, MARKER, durable=True)
            lease = self.enter_context(Lease(self.staging.parent))
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from None
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()
        return lease

    def hold(self) -> None:
        """Become the folder's only writer, or check that this still is."""
        self._lease.check()

    def records(self, key: str) -> Records:
        return Records(self.path / key, self.staging)

    def borrow(self, key: str, source: Records) -> None:
        """Start a checkpoint from the steps that a run has taken already: all of them, or none."""
        steps = [name for name in source.names() if name.startswith("batch")]
        if not steps or (self.path / key).exists():
            return
        draft = Records(partial_name(self.staging), self.staging)
        with contextlib.suppress(Damaged):
            for name in steps:
                if (arrays := source.load(name)) is None:
                    return
                draft.save(name, arrays)
            draft.path.rename(self.path / key)

    def discard(self, key: str) -> None:
        self.hold()
        remove_tree(self.path / key, self.staging)

    def answer(self, key: str, request: Request) -> Estimate | None:
        """The stored estimate, unless solving again could do better."""
        document = self.records(key).document(ANSWER)
        if document is None:
            return None
        bits, (low, high) = document["bits"], document["interval"]
        converged = document["exact"] or max(bits - low, high - bits) <= request.tol
        if not converged and (document["tol"], document["max_passes"]) != (request.tol, request.max_passes):
            return None
        return Estimate(bits, (low, high), converged, tuple(Step(*step) for step in document["history"]))

    def keep(self, key: str, estimate: Estimate, request: Request) -> None:
        self.hold()
        self.records(key).save(
            ANSWER,
            {},
            bits=estimate.bits,
            interval=estimate.interval,
            history=estimate.history,
            exact=not estimate.history,
            tol=request.tol,
            max_passes=request.max_passes,
        )

    def drop_steps(self, key: str) -> None:
        """Free a checkpoint's disk, from its last step back, so that what a kill leaves can still be continued."""
        records = self.records(key)
        steps = [name for name in records.names() if name != ANSWER]
        for name in sorted(steps, key=lambda name: (len(name), name), reverse=True):
            records.drop(name)
