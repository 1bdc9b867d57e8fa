"""The test data, which is read in batches and never copied into the run."""

import functools
from collections.abc import Iterator

from concap_scale.data import Points
from concap_scale.data.targets import has_class
from concap_scale.errors import InputError
from concap_scale.inputs.source import fingerprint
from concap_scale.stages.stage1_tangents import Batch
from concap_scale.store import spans


class TestData:
    def __init__(self, points: Points) -> None:
        if points.targets is None or not has_class(points.targets).any():
            raise InputError("--test-data has no classes, and a test accuracy needs them. Give them as --test-targets.")
        self.points, self.targets = points, points.targets

    @functools.cached_property
    def fingerprint(self) -> str:
        """Finding it checks every value."""
        try:
            return f"{self.points.scan()}-{fingerprint(self.targets)}"
        except InputError as error:
            raise InputError(f"In --test-data: {error}") from None

    def batches(self, n_rows: int) -> Iterator[Batch]:
        for rows in spans(len(self.targets), n_rows):
            yield Batch(rows.start, self.points.model_rows(rows.start, rows.stop))
