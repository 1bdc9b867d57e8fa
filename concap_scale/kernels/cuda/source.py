"""The CUDA source, and the sizes on which it and the code that launches it must agree."""

from importlib import resources

import numpy as np

THREADS = 256  # per block, where each thread works alone
GROUP = 16  # labels in one vector load; cuBLAS also wants int8 dimensions in multiples of this
TILE = 64  # rows and columns of counts in one block of `compare`
LANES = 32  # columns of the vectors that one warp carries
WINDOW = 128  # table entries that one warp of `scatter` holds in shared memory
SCATTER_WARPS = 3  # their windows fill the 48 KiB that a block may declare
GATHER_WARPS = 16
# float32 running sums move into float64 this often.
FLUSH_ROWS = 4096
FLUSH_CODES = 64

OPTIONS = ("--std=c++17",)
LABEL_TYPES = {np.dtype(np.uint8): "unsigned char", np.dtype(np.uint16): "unsigned short"}
FILES = ("common.cuh", "labelling.cu", "counting.cu", "implicit.cu")


def source(label_type: np.dtype) -> str:
    """Every kernel, for labels of one type. It includes no header, so NVRTC alone can compile it."""
    sizes = {
        "GROUP": GROUP,
        "TILE": TILE,
        "LANES": LANES,
        "WINDOW": WINDOW,
        "SCATTER_WARPS": SCATTER_WARPS,
        "GATHER_WARPS": GATHER_WARPS,
        "FLUSH_ROWS": FLUSH_ROWS,
        "FLUSH_CODES": FLUSH_CODES,
    }
    parts = [f"using label_t = {LABEL_TYPES[label_type]};"]
    parts += [f"constexpr int {name} = {size};" for name, size in sizes.items()]
    parts += [f'#line 1 "{name}"\n{resources.files(__package__).joinpath(name).read_text()}' for name in FILES]
    return "\n".join(parts)
