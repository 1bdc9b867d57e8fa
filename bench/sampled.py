"""The 60,000 concepts of the `whole` part's run, judged on 8,000 points and extrapolated to all of them."""

import shutil

import concap_scale as cs
from bench.harness import IMAGES, WORK
from bench.whole import RUN

M = 8000


def after_the_tangents(run):
    return sum(stage.seconds for stage in cs.open_run(run).stages() if stage.name in ("labels", "spectrum"))


def measure(network):
    whole, out = cs.open_run(RUN), WORK / "sampled.zarr"
    shutil.rmtree(out, ignore_errors=True)
    concepts = {name: whole.array(f"concepts/{name}") for name in ("weights", "bias")}
    options = network.options() | {"weights": None, "memory": "3GB", "device": "cpu"}
    result = cs.entropy(concepts=concepts, data=IMAGES, eval_points=M, out=out, **options)
    found = {
        **{name: getattr(result, name) for name in ("bits", "all_points_bits", "all_points_interval")},
        "full_bits": whole.result.bits,
        "stage_seconds": {stage.name: stage.seconds for stage in cs.open_run(out).stages()},
        "share_of_the_full_time": after_the_tangents(out) / after_the_tangents(RUN),
    }
    shutil.rmtree(out)
    return found
