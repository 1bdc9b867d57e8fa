"""Points that are stored in their own 8 bits, and scaled to float32 when they are read."""

from pathlib import Path

import numpy as np

from concap_scale.data import Preprocessing
from concap_scale.store.arrays import ArraySpec, ChunkedArray, Selection
from concap_scale.store.manifest import Scaling


class ScaledArray(ChunkedArray):
    """`read` gives float32 points, to the bit as the run's preprocessing makes them. `write` takes the 8-bit values."""

    def __init__(self, path: Path, spec: ArraySpec, staging: Path, scaling: Scaling) -> None:
        super().__init__(path, spec, staging)
        self._steps = Preprocessing(scaling.scale, scaling.shift, mean=scaling.mean, std=scaling.std)
        self._channels = max(len(values or [0]) for values in (scaling.mean, scaling.std))

    def read(self, *selection: Selection) -> np.ndarray:
        return self.scaled(super().read(*selection))

    def scaled(self, stored: np.ndarray) -> np.ndarray:
        by_channel = stored.reshape(len(stored), self._channels, np.prod(stored.shape[1:]) // self._channels)
        return self._steps.apply(by_channel).reshape(stored.shape)
