import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cluster.support import NETWORK, ROUTES, Problem


@pytest.fixture(scope="session")
def problem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problem")
    (folder / "network.py").write_text(NETWORK)
    np.save(folder / "points.npy", np.random.default_rng(0).normal(size=(1024, 6)).astype(np.float32))
    return Problem(f"{folder / 'network.py'}:build", folder / "points.npy", folder)


@pytest.fixture(scope="session")
def alone(problem):
    """By route, the run of one thread in this process."""
    return {route: problem.run(problem.folder / route, route, device="cpu", workers=1) for route in ROUTES}


@pytest.fixture(scope="session")
def stub_gpus(tmp_path_factory):
    """The environment in which a new process finds two GPUs that do not work."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and gcc")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("driver_stub.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    shutil.copy(folder / "libnvidia-ml.so.1", folder / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder)}
