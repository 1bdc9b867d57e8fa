"""What real CuPy and NVRTC can confirm without a GPU."""

import inspect
import operator
import re

import pytest

from concap_scale.kernels.cuda.device import LABEL_TYPES, OPTIONS, CupyDevice, cuda_source
from testkit.cuda_emulator import EmulatedDevice, kernels


@pytest.mark.parametrize("label_type", LABEL_TYPES, ids=str)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_every_kernel_compiles_and_stays_in_registers(architecture, label_type):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    program = nvrtc.createProgram(cuda_source(label_type), "kernels.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, f"-arch={architecture}", "-ftz=true"])
        finally:
            log = nvrtc.getProgramLog(program)
            print(log)
        cubin, ptx = nvrtc.getCUBIN(program), nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)

    assert cubin.startswith(b"\x7fELF") and "warning" not in log
    entries = {entry.partition("(")[0]: entry for entry in ptx.split(".entry ")[1:]}
    assert entries.keys() == kernels(label_type).keys()
    assert ".local" not in ptx and not re.search(r"\b(atom|red)\.", ptx)
    assert re.search(r"st\.global\.v4\.[ub]32", entries["one_hot"]), "one-hot writes are not 16 bytes wide"


def test_cupy_has_every_name_that_only_a_gpu_would_reach():
    cupy, cupyx = pytest.importorskip("cupy"), pytest.importorskip("cupyx")
    text = inspect.getsource(CupyDevice)
    for owner, prefix in [(cupy, r"self\.xp"), (cupyx, "cupyx"), (cupy.cuda.MemoryPool, r"\bpool")]:
        names = re.findall(prefix + r"\.([\w.]+)", text)
        assert names and all(callable(operator.attrgetter(name)(owner)) for name in names)
    assert set(vars(EmulatedDevice().xp)) <= set(dir(cupy))
