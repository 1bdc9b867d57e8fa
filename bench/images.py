"""The time of checking JPEG files and copying them into a run, with `--resize 224`.

The peer is a plain Pillow loop on one thread, which decodes and resizes each file once. It resizes in 8 bits and writes
nothing, whereas a run resizes in float32, checks and fingerprints the values, and writes them to disk. The check of
so small a model also decodes a sample of 1,024 images, however many there are.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bench.harness import CORES, WORK, best_seconds

N_IMAGES, WIDTH, HEIGHT, SIDE = 2000, 500, 375, 224


def write(folder):
    """Write smooth images with some grain. They differ a little in size, and compress about as photographs do."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 32, (HEIGHT + 20, WIDTH + 20, 3), np.uint8)
    for number in range(N_IMAGES):
        width, height = (int(side + rng.integers(-20, 21)) for side in (WIDTH, HEIGHT))
        smooth = Image.fromarray(rng.integers(0, 224, (30, 40, 3), np.uint8)).resize((width, height))
        Image.fromarray(np.asarray(smooth) + grain[:height, :width]).save(folder / f"{number:04}.jpg", quality=90)


def plain_loop(folder):
    for path in sorted(folder.iterdir()):
        with Image.open(path) as image:
            np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def check_and_copy(folder, workers):
    import torch

    from concap_scale.runs.driver import Driver
    from concap_scale.settings import settings_of

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.AvgPool2d(32), torch.nn.Flatten(), torch.nn.Linear(3 * (SIDE // 32) ** 2, 2))
    options = {"model": model, "data": folder, "resize": SIDE, "scale": 1 / 255, "workers": workers, "device": "cpu"}
    with tempfile.TemporaryDirectory(dir=WORK) as scratch, Driver(*settings_of(options)) as driver:
        driver.prepare(driver.open(Path(scratch, "run")))


def measure():
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        write(folder)
        file_bytes = sum(path.stat().st_size for path in folder.iterdir())
        plain, one_core, all_cores = best_seconds(
            lambda: plain_loop(folder),
            lambda: check_and_copy(folder, 1),
            lambda: check_and_copy(folder, CORES),
            repeats=1,
        )
    return {
        "images": N_IMAGES,
        "file_bytes": file_bytes,
        "seconds": {"plain_loop": plain, "one_core": one_core, "all_cores": all_cores},
        "ratio_on_one_core": one_core / plain,
        "ratio_on_all_cores": all_cores / plain,
    }
