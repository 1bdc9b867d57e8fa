"""Progress, as events. Only the command line draws them."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """An event that says that `done` of the `total` units of `stage` are finished. `detail` is for people.

    A solver's total is its current guess at the passes that it will need.
    """

    stage: str
    done: int
    total: int
    detail: str = ""


OnProgress = Callable[[Progress], None]


def ignore(_: Progress) -> None:
    pass


def count_progress(on_progress: OnProgress, stage: str, total: int) -> Callable[[int], None]:
    """Turns calls that say "this many more" into events."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        on_progress(Progress(stage, done, total))

    advance(0)
    return advance
