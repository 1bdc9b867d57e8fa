"""Imported once by the process that `testkit.forks` forks from. It must start no thread."""

import contextlib
import gc
import importlib

import numpy as np

from concap_scale.kernels import get_backend

MODULES = ["concap_scale.cli", "concap_scale.models", "concap_scale.api"]
MODULES += [f"concap_scale.cluster.{name}" for name in ("clients", "on_dask")]
MODULES += ["torch.fx.experimental.symbolic_shapes", "distributed.http.health", "dask.array", "pynvml"]

for name in MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

# Numba takes longer to load its kernels than a small run takes.
backend = get_backend("cpu")
for n_classes in (3, 4):
    slopes, offsets = np.ones((8, n_classes - 1, 4), np.float32), np.zeros((8, n_classes), np.float32)
    labels = backend.label(slopes, offsets, [np.ones((8, 4), np.float32)])
    rows = backend.pack_rows(labels, n_classes)
    backend.count([(rows, rows)])
    backend.multiply_stripes([backend.pack_stripe([labels], labels.shape, n_classes)], np.ones((8, 64), np.float32))
gc.freeze()
