import gzip
import struct

import numpy as np
import pytest


def _idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.astype(np.uint8).tobytes()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Made-up data sets in the real formats: 100 training and 20 test images, brighter with their class."""
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)

    def images(count, *shape):
        classes = np.arange(count) % 10
        return (rng.integers(0, 160, (*shape, count)) + 10 * classes).T, classes

    for name, ending, pack in (("mnist", "", bytes), ("fashion-mnist", ".gz", gzip.compress)):
        (root / name).mkdir()
        for part, count in (("train", 100), ("t10k", 20)):
            for kind, values in zip(("images-idx3", "labels-idx1"), images(count, 28, 28), strict=True):
                (root / name / f"{part}-{kind}-ubyte{ending}").write_bytes(pack(_idx(values)))
    (root / "cifar-10-batches-bin").mkdir()
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        pixels, classes = images(20, 3072)
        (root / "cifar-10-batches-bin" / f"{name}.bin").write_bytes(np.c_[classes, pixels].astype(np.uint8).tobytes())
    return root
