"""Made these folders under release 0.1.0, from a copy of `format-1/` as the working directory. They are frozen.

`other` is a run to compare with `format-1/finished`. `work` is the `--out` of a finished exact comparison and of an
interrupted iterative one. `tracked` and `tracker` are the two kinds of history.
"""

import contextlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np

import concap_scale as cs
from concap_scale import analysis
from concap_scale.store.files import read_document, write_group


def stop_after_one_pass(event):
    if event.detail.startswith("pass 1"):
        raise KeyboardInterrupt


def make(folder):
    from safetensors.torch import save_file

    labels = cs.open_run("finished").array("labels")[:]
    cs.entropy(labels=np.roll(labels, 1, axis=0), out="other", similarity="implicit", workers=1)
    analysis.compare(["finished", "other"], out="work", workers=1)
    with contextlib.suppress(KeyboardInterrupt):
        analysis.compare(["finished", "other"], out="work", solver="lanczos", seed=1, progress=stop_after_one_pass)

    network = runpy.run_path("inputs/model.py")["build"]()
    Path("checkpoints").mkdir()
    save_file(network.state_dict(), "checkpoints/epoch1.safetensors")
    analysis.track("inputs/model.py:build", "checkpoints", "inputs/points.npy", "tracked", limit=32, workers=1)
    cs.Tracker("inputs/points.npy", "tracker", limit=32, workers=1).measure(network, 5)

    for control in Path().glob("track*/*/control"):
        write_group(control, json.loads(json.dumps(read_document(control)).replace(f"{Path.cwd()}/", "")))
    shutil.rmtree("work/control")
    for name in ("other", "work", "checkpoints", "tracked", "tracker"):
        shutil.copytree(name, folder / name)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
