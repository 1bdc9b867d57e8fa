import json
import shlex
import sys

import pytest
from typer.testing import CliRunner

from concap_scale import doctor
from concap_scale.cli import app
from concap_scale.cluster import node
from concap_scale.kernels.cpu import CpuBackend
from tests.cluster.support import python, without_a_gpu

CUDA_12 = ["install", "cupy-cuda12x[ctk]>=14", "dask-cuda[cu12]>=26.10"]
CUDA_13 = ["install", "cupy-cuda13x[ctk]>=14", "dask-cuda[cu13]>=26.10"]
COMPLETE = ["cupy-cuda13x", "dask-cuda", "cuda-bindings"]


@without_a_gpu
def test_a_cpu_node_passes():
    done = CliRunner().invoke(app, ["doctor", "--json"])
    found = json.loads(done.stdout)
    assert (done.exit_code, found["problems"], found["gpus"], found["driver"]) == (0, [], [], None)
    (worker,) = found["workers"]
    assert {check["name"]: check["passed"] for check in worker["checks"]} == dict.fromkeys(
        ["label", "tiles", "stripes", "count"], True
    )
    assert {"python", "concap-scale", "torch", "dask"} <= found["versions"].keys()


@without_a_gpu
def test_a_wrong_kernel_is_a_problem(monkeypatch):
    count = CpuBackend.count
    monkeypatch.setattr(CpuBackend, "count", lambda self, slabs: count(self, slabs).clip(max=2048))
    done = CliRunner().invoke(app, ["doctor"])
    assert done.exit_code == 1 and "The CPU failed the check 'count': 3 of 95 wrong" in done.stdout


@without_a_gpu
def test_a_gpu_without_cupy_is_named_with_what_to_install(stub_gpus):
    bare = "import sys; sys.modules.update(cupy=None); from concap_scale.cli import main; main()"
    done = python("-c", bare, "doctor", env=stub_gpus | {"STUB_CUDA": "12040", "CUDA_VISIBLE_DEVICES": "1"})
    assert done.returncode == 1, done.stderr
    for line in ["580.1, for CUDA up to 12.4", "GPU 1: Stub GPU, 80 GB, sm_90", "no CuPy", shlex.join(CUDA_12)]:
        assert line in done.stdout
    assert "GPU 0" not in done.stdout


@pytest.mark.parametrize(
    ("driver", "capability", "usable"),
    [
        ((13, 0), (9, 0), [12, 13]),
        ((14, 1), None, [12, 13]),
        ((12, 8), (9, 0), [12]),
        ((13, 0), (7, 0), [12]),
        ((11, 8), (8, 0), []),
        (None, None, [12, 13]),
    ],
)
def test_the_cuda_versions_that_a_node_can_run(driver, capability, usable):
    assert doctor.find_usable_majors(driver, [node.Gpu("0", capability=capability)]) == usable


@pytest.mark.parametrize(
    ("usable", "installed", "torch_cuda", "commands"),
    [
        ([12, 13], COMPLETE, 13, []),
        ([12, 13], ["cupy", "dask-cuda", "cuda-bindings"], 12, []),
        ([12, 13], [], 13, [CUDA_13]),
        ([12, 13], [], 12, [CUDA_12]),
        ([12, 13], COMPLETE[:2], 13, [["install", CUDA_13[2]]]),
        ([12, 13], COMPLETE, None, [["uninstall", "-y", "torch"], ["install", "torch>=2.11"]]),
        ([12], COMPLETE, 12, [["uninstall", "-y", "cupy-cuda13x"], CUDA_12]),
        ([12], [], 13, [CUDA_12, ["uninstall", "-y", "torch"], ["install", "torch==2.10.*"]]),
    ],
)
def test_install_commands_name_only_what_is_missing(usable, installed, torch_cuda, commands):
    found = doctor.suggest_installs(usable, dict.fromkeys(installed, "1"), torch_cuda)
    assert [shlex.split(command) for command in found] == [[sys.executable, "-m", "pip", *words] for words in commands]
