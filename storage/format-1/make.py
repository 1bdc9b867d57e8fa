"""Made `half` and `finished`, while format 1 was current. They are frozen: a new format gets a folder of its own.

python storage/format-1/make.py FOLDER
"""

import contextlib
import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import concap_scale as cs
from concap_scale.pipeline.driver import Driver
from concap_scale.pipeline.options import split
from concap_scale.store import Blocks, RunStore
from concap_scale.store.files import write_group

N = 192
BLOCKS = Blocks(points=128, model=32, batch=64, band=64, stripe=128, tile=64)


def stop_halfway(event):
    if (event.stage, event.done) == ("labels", 1):
        raise KeyboardInterrupt


def make(folder):
    inputs, half, finished = folder / "inputs", folder / "half", folder / "finished"
    inputs.mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "inputs" / "model.py", inputs)
    points = np.random.default_rng(0).integers(-16, 17, (N, 4)).astype(np.float32) / 8
    np.save(inputs / "points.npy", points)
    network = runpy.run_path(str(inputs / "model.py"))["build"]()
    np.save(inputs / "targets.npy", network(torch.from_numpy(points)).argmax(dim=1).numpy())

    options = {"model": f"{inputs}/model.py:build", "data": inputs / "points.npy", "targets": inputs / "targets.npy"}
    options |= {"solver": "lanczos", "similarity": "tiles", "workers": 1, "device": "cpu"}
    with Driver(*split(options)) as driver:
        store = driver.open(half)
        driver.prepare(RunStore(half, replace(store.manifest, blocks=BLOCKS)))
    with contextlib.suppress(KeyboardInterrupt):
        cs.resume(half, progress=stop_halfway)
    cs.resume(shutil.copytree(half, finished))

    for run in (half, finished):  # the journal then finds the inputs from this folder, wherever it is
        journal = json.dumps(RunStore.open(run).read_control()).replace(f"{folder}/", "")
        write_group(run / "control", json.loads(journal))


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
