"""Becoming the only writer of a folder, whether it holds a run or the work of an analysis."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from concap_scale.errors import ConcapError, InputError
from concap_scale.files import LINGERING, exists, is_debris, make_folder, remove_tree
from concap_scale.store.lease import LOST, Lease
from concap_scale.store.metadata import Damaged


def is_vacant(folder: Path) -> bool:
    """Whether the folder is empty, apart from what a driver leaves if it is killed before it has claimed it."""
    return (
        folder.is_dir()
        and all(child.name == "control" or is_debris(child) for child in folder.iterdir())
        and all(child.name.startswith("lease-") or is_debris(child) for child in folder.glob("control/*"))
    )


def _withdraw(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so that nobody can add to it while it is emptied."""
    with contextlib.suppress(FileNotFoundError):
        if exists(path) and path.is_dir():
            remove_tree(path, path.parent)
        elif not path.name.startswith(LINGERING):
            path.unlink()


@contextlib.contextmanager
def holding(folder: Path, claim: Callable[[], None]) -> Iterator[tuple[Lease, Path]]:
    """Take the folder's lease, call `claim` to mark the folder as ours, and give the lease with a staging folder.

    Every write passes through the staging folder, which lives only as long as the hold. Tasks can outlive their
    driver, and without it they can write nothing: not under a later driver, nor into a new run at the same path.
    """
    shared = folder / "control" / "staging"
    own = shared / uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        try:
            make_folder(folder)
            lease = stack.enter_context(Lease(shared.parent))
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
        claim()
        make_folder(shared)
        for earlier in list(shared.iterdir()):
            _withdraw(earlier)
        try:
            own.mkdir()
            yield lease, own
        except Exception as error:
            if isinstance(error, FileNotFoundError | Damaged) and not own.exists():
                raise ConcapError(f"{folder} {LOST}") from None
            raise
        finally:
            with contextlib.suppress(OSError):
                _withdraw(own)
                shared.rmdir()
