"""The one loop that meets damage, has it mended, and tries again."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from concap_scale.errors import ConcapError
from concap_scale.store import Damaged

T = TypeVar("T")

MENDS_PER_FILE = 2


def repairing(attempt: Callable[[], T], mend: Callable[[Damaged], None]) -> T:
    """Call `attempt` until it meets no damage. `mend` sees to it that the next attempt writes a damaged file again."""
    mended: Counter[Path] = Counter()
    while True:
        try:
            return attempt()
        except Damaged as damage:
            if mended[damage.path] == MENDS_PER_FILE:
                raise ConcapError(f"{damage}, even after it was written again. Check the disk.") from None
            mended[damage.path] += 1
            mend(damage)


def needs_repair(damage: Damaged) -> ConcapError:
    """The error for damage in a run that the caller may only read."""
    return ConcapError(f"{damage}. Run `concap verify --repair` on that run, then repeat this.")
