"""What the names of the solvers' checkpoints say about them."""

import re


def rests_on(later: str, earlier: str) -> bool:
    """Whether one checkpoint was computed from another, and fits no other version of it."""
    if earlier.startswith("subspace"):
        return later.startswith("after")
    steps = [re.fullmatch(r"(.*)-step(\d+)", name) for name in (later, earlier)]
    return bool(steps[0] and steps[1] and steps[0][1] == steps[1][1] and int(steps[0][2]) > int(steps[1][2]))


def is_step(name: str) -> bool:
    """Whether a checkpoint cost a pass. The first of each batch holds only its probes."""
    return "-step" in name and not name.endswith("-step0")


def is_plain_lanczos(name: str) -> bool:
    return name.startswith("batch")
