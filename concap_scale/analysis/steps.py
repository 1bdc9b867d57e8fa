"""Progress through many solves, as one stage."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from concap_scale.pipeline.events import OnProgress, Progress, ignore
from concap_scale.spectrum import Step

T = TypeVar("T")


def following(
    items: Sequence[T], stage: str, progress: OnProgress | None
) -> Iterator[tuple[T, Callable[[Step], None]]]:
    """Each item, with a callback that shows its solver's steps."""
    report = progress or ignore
    for done, item in enumerate(items):

        def on_step(step: Step, done: int = done) -> None:
            report(Progress(stage, done, len(items), f"pass {step.passes}: {step.bits:.4f} ± {step.half_width:.4f}"))

        report(Progress(stage, done, len(items)))
        yield item, on_step
    report(Progress(stage, len(items), len(items)))
