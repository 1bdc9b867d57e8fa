import json
import types

import numpy as np

from bench.gpu_kernels import Sizes, measure
from tests.kernels.cuda_emulator import EmulatedDevice, plain


def test_the_benchmark_runs_to_the_end_and_gives_json():
    device = EmulatedDevice()
    device.xp.linalg = types.SimpleNamespace(eigvalsh=lambda matrix: np.linalg.eigvalsh(plain(matrix)))
    small = dict.fromkeys(["n_concepts", "tile_rows", "slab_points", "stripe_rows", "stripe_points"], 16)
    figures = json.loads(json.dumps(measure(Sizes(**small, eigen_rows=16, repeats=1), device)))

    tiles, implicit = figures["tiles"], figures["implicit"]
    assert tiles["share_of_cublas"] == tiles["tera_ops"] / tiles["cublas_tera_ops"]
    assert implicit["times_dense"] == implicit["seconds"] / implicit["dense_seconds"]
    assert list(figures["routes"]["64 classes"]) == ["int8", "float16", "float32", "compare"]
    assert figures["labelling"]["tera_flops"] > 0 and figures["eigvalsh"]["seconds"] > 0
