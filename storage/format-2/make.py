"""Made `half`, `finished` and `judged` while format 2 was current. They are frozen: a new format gets its own folder.

python -m storage.format-2.make FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import concap_scale as cs
from concap_scale.store import Blocks, RunStore
from concap_scale.store.files import write_group
from tests.store import runs

N = 48
BLOCKS = Blocks(points=32, model=16, batch=16, band=16, stripe=32, tile=32)


def make(folder):
    inputs, rng = folder / "inputs", np.random.default_rng(0)
    inputs.mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "inputs" / "model.py", inputs)
    for name, n in (("train", N), ("test", 20)):
        np.savez(inputs / name, pixels=rng.integers(0, 33, (n, 4), np.uint8), gate=rng.random((n, 4)) < 0.8)
    np.save(inputs / "targets.npy", rng.choice(["ant", "bee", "cow"], N))

    options = {"model": f"{inputs}/model.py:Gated", "model_args": {"width": 8}, "data": inputs / "train.npz"}
    options |= {"input_key": "pixels", "scale": 0.125, "shift": -2, "similarity": "tiles"}
    half = runs.create(folder / "half", BLOCKS, **options, outputs=(0, 1, 3), targets=inputs / "targets.npy")
    cs.resume(shutil.copytree(runs.interrupt(half, "labels", 1), folder / "finished"))
    runs.finished(
        folder / "judged", BLOCKS, **options, eval_data=inputs / "test.npz", layer="hidden", keep_concepts=False
    )

    for run in ("half", "finished", "judged"):  # the inputs are then found from this folder, wherever it is
        control = json.dumps(RunStore.open(folder / run).read_control()).replace(f"{folder}/", "")
        write_group(folder / run / "control", json.loads(control))


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
