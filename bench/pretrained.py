"""Two pretrained classifiers from the Hugging Face Hub, through the command line, against plain references."""

import contextlib
import copy
import functools
import importlib.util
import itertools
import logging
import os
import signal
import tempfile
from pathlib import Path

import numpy as np

import concap_scale as cs
from bench.forks import Command
from bench.harness import concap
from tests import naive

TEXT_MODEL, IMAGE_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "microsoft/resnet-50"
# ImageNet's bee, boathouse, monastery, palace, flowerpot, stupa, vase, lakeside, valley and daisy.
OUTPUTS = [309, 449, 663, 698, 738, 832, 883, 975, 979, 985]
# Written and labelled by a language model, for this benchmark.
PRAISE = """A warm and funny film.|I loved every minute.|The cast is superb.|It earns its happy ending.|Well shot.
A small story, told with great care.|The best thing she has made.|Sharp, quick and kind.|I left the cinema smiling.
The music lifts every scene.|Not a dull moment.|Better than the book.|A clever plot that never cheats.|Go and see it.
The children in it are wonderful.|It gets better as it goes.|A fine first feature.|Quiet, but it stays with you.
The jokes all land.|Two hours flew by.|An honest and moving portrait.|Worth the wait.|I would watch it again tomorrow.
Far stranger and richer than I expected."""
BLAME = """A cold and tedious film.|I kept yawning.|The cast looks bored.|The ending makes no sense.|Badly lit.
A thin story, stretched past breaking.|The worst thing he has made.|Slow, loud and mean.|I left before the end.
The music drowns every scene.|Not one good line.|Read the book instead.|A plot full of holes.|Skip it.
The children in it are unbearable.|It falls apart after ten minutes.|A clumsy first feature.|Soon forgotten.
None of the jokes land.|It felt like four hours.|A smug and shallow portrait.|Not worth the ticket.
Once was too often.|Far duller and cheaper than I expected."""


def unavailable():
    return None if importlib.util.find_spec("transformers") else "it needs the hf extra"


def unpadded_labels(module, tokenizer, texts):
    """H in float64. Each tangent is taken on its text alone, where there is no padding and so no mask to get wrong."""
    import torch

    module = copy.deepcopy(module).double().eval().requires_grad_(False)
    encoded = tokenizer(texts, padding=True, return_tensors="pt")
    points, rows = module.get_input_embeddings()(encoded["input_ids"]), []

    def logits(embeddings):
        return module(inputs_embeds=embeddings[None]).logits[0]

    for point, length in zip(points, encoded["attention_mask"].sum(dim=1), strict=True):
        own = point[:length]
        jacobian = torch.autograd.functional.jacobian(logits, own)
        rows.append((logits(own) + torch.einsum("utd,ntd->nu", jacobian, points[:, :length] - own)).argmax(dim=1))
    return torch.stack(rows).numpy()


def sliced(module, outputs):
    """The wrapper that `--outputs` replaces."""
    import torch

    class Sliced(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, pixels):
            return self.inner(pixel_values=pixels).logits[:, outputs]

    return Sliced()


def save_crops(folder, side):
    """Writes four square crops of each of scikit-learn's two sample photographs, and returns them."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    folder.mkdir()
    corners = itertools.product(load_sample_images().images, (0, 427 - side), (90, 550 - side))
    crops = [Image.fromarray(photo[top : top + side, left : left + side]) for photo, top, left in corners]
    for number, crop in enumerate(crops):
        crop.save(folder / f"{number}.png")
    return crops


class _Killer(logging.Handler):
    def __init__(self, block):
        super().__init__()
        self._words = ["concepts", str(block)]

    def emit(self, record):
        if record.getMessage().split()[1:] == self._words:
            os.kill(os.getpid(), signal.SIGKILL)


def _killing_itself(block):
    logger = logging.getLogger("concap_scale.store")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_Killer(block))
    return contextlib.nullcontext()


def run_until_killed(block, *flags):
    """Runs the command on one worker, and has it killed as that block of concepts begins."""
    outcome = Command("run", *flags, "--workers", 1, around=functools.partial(_killing_itself, block)).wait()
    if outcome.status != -signal.SIGKILL:
        raise RuntimeError(f"The run was not killed, but ended with {outcome.status}: {outcome.stderr}")


def labels_of(run):
    return cs.open_run(run).array("labels")[:]


def _text(folder):
    import pandas as pd
    import transformers

    texts = [text for group in (BLAME, PRAISE) for line in group.splitlines() for text in line.split("|")]
    pd.DataFrame({"sentence": texts, "label": np.arange(48) // 24}).to_parquet(folder / "reviews.parquet")
    flags = ["--model", f"hf:{TEXT_MODEL}", "--data", folder / "reviews.parquet", "--device", "cpu"]
    tight, wide = folder / "tight.zarr", folder / "wide.zarr"
    run_until_killed(0, *flags, "--out", tight)
    left = {stage.name: [stage.done, stage.total] for stage in cs.open_run(tight).stages()}
    runs = {tight: concap("resume", tight), wide: concap("run", *flags, "--max-length", 24, "--out", wide)}
    module = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL)
    expected = unpadded_labels(module, transformers.AutoTokenizer.from_pretrained(TEXT_MODEL), texts)
    paddings = [
        {"tokens": cs.open_run(path).array("features").shape[1] // module.config.dim}
        | {name: result[name] for name in ("bits", "accuracy", "notes", "peak_bytes")}
        | {"labels_unlike_reference": int((labels_of(path) != expected).sum())}
        for path, result in runs.items()
    ]
    return {
        "model": TEXT_MODEL,
        "n": len(texts),
        "reference_bits": naive.capacity(expected),
        "blocks_done_at_kill": left,
        "killed_and_resumed": paddings[0],
        "padded_further": paddings[1],
    }


def _images(folder):
    import transformers

    crops, run, wrapped = save_crops(folder / "photos", 280), folder / "photos.zarr", folder / "wrapped.zarr"
    flags = ["--model", f"hf:{IMAGE_MODEL}", "--data", folder / "photos", "--outputs", ",".join(map(str, OUTPUTS))]
    result = concap("run", *flags, "--memory", "3GB", "--device", "cpu", "--out", run)
    module = transformers.AutoModelForImageClassification.from_pretrained(IMAGE_MODEL)
    pixels = transformers.AutoImageProcessor.from_pretrained(IMAGE_MODEL, backend="pil")(crops)["pixel_values"]
    expected = cs.capacity(sliced(module, OUTPUTS), np.stack(pixels), wrapped, device="cpu")
    return {
        "model": IMAGE_MODEL,
        "n": len(crops),
        "wrapper_bits": expected.bits,
        "labels_unlike_wrapper": int((labels_of(run) != labels_of(wrapped)).sum()),
    } | {name: result[name] for name in ("bits", "outputs", "notes", "peak_bytes")}


def measure():
    with tempfile.TemporaryDirectory() as folder:
        return {"text": _text(Path(folder)), "images": _images(Path(folder))}
