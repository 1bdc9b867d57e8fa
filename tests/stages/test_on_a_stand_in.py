"""The GPU route at full size, on a device that only counts bytes."""

import math
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from concap_scale import kernels
from concap_scale.cluster.node import gpu_topology
from concap_scale.planning.advice import find_refusal
from concap_scale.planning.plan import Planner, choose_blocks
from concap_scale.settings import Request
from concap_scale.stages.costs import Budget
from concap_scale.stages.stage2_stripes import Stripes
from concap_scale.store.manifest import Blocks, Manifest, Problem
from testkit.rehearsal import rehearse
from testkit.stand_in import Card, standing_in

GIB = 1 << 30
MILLION = Problem("model", 1_281_167, 8000, 1000, 1000, 2048, (2048,), keep_concepts=False, parameter_bytes=25 * 10**6)
pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")


def budget_of(card, limit=None):
    return Budget(replace(gpu_topology(1, 50 * GIB), device_memory=card), limit)


class Blank:
    """Labels that take no memory and no time to read."""

    def read(self, rows, columns):
        return np.broadcast_to(np.uint16(0), (rows.stop - rows.start, columns.stop - columns.start))


@pytest.mark.parametrize(("card_bytes", "limit"), [(16 * GIB, None), (80 * GIB, 12 * GIB)])
def test_a_pass_over_a_million_points_of_1000_classes_fits_as_planned(tmp_path, monkeypatch, card_bytes, limit):
    budget = budget_of(card_bytes, limit)
    blocks = choose_blocks(MILLION, budget)
    solving = Planner(MILLION, blocks, budget, Request(tol=0.01)).plan().stages["spectrum"]
    assert solving.least_device_memory < solving.peak_device_memory <= (limit or card_bytes)

    tall = replace(blocks, band=1 << 18)  # There is less to call, and the device holds no less.
    store = types.SimpleNamespace(manifest=Manifest(MILLION, tall, {}), array=lambda _: Blank())
    card, job = Card(card_bytes - GIB // 2), Stripes(store, solving.allowance)
    np.lib.format.open_memmap(tmp_path / "vectors.npy", "w+", np.float32, (MILLION.n_concepts, 32))
    monkeypatch.setattr(kernels, "check_labels", lambda *_: None)
    monkeypatch.setattr(Card, "send", lambda *_: None)
    monkeypatch.setattr(Card, "fetch", lambda _, shape, dtype: np.zeros(shape, dtype))
    with standing_in(card, limit), job.running():
        job.multiply(range(job.n_blocks), tmp_path / "vectors.npy")
    assert solving.peak_device_memory / 2 < card.peak <= solving.peak_device_memory
    assert card.counts["launches"] < 100 * job.n_blocks


def test_a_stage_that_the_card_cannot_hold_is_refused_beforehand(tmp_path):
    budget = budget_of(GIB)
    plan = Planner(MILLION, choose_blocks(MILLION, budget), budget, Request(tol=0.01)).plan()
    assert str(find_refusal(plan, tmp_path)).startswith("The spectrum stage needs 2.")


def test_a_run_whose_blocks_were_sized_for_the_host_still_fits_a_small_card():
    problem = Problem("model", 5 * 10**6, 5 * 10**6, 10, 10, 784, (784,), keep_concepts=False)
    blocks = Blocks(points=1024, model=1024, batch=1024, band=1024, stripe=256, tile=4096)
    plan = Planner(problem, blocks, budget_of(16 * GIB), Request()).plan()
    assert plan.stages["labels"].least_device_memory < 2 * GIB


@pytest.mark.parametrize("card_bytes", [80 * GIB, 40 << 20], ids=["whole concepts", "groups of outputs"])
def test_no_jacobian_but_the_guards_crosses_the_bus(tmp_path, card_bytes):
    n, shape, concept_bytes = 32, (3, 32, 32), 4 * 999 * 3 * 32 * 32
    module = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(900, 1000))
    options = {"n_classes": 1000, "card_bytes": card_bytes, "keep_concepts": False, "context": False}
    plan, stages = rehearse(module, torch.randn(n, *shape), tmp_path, **options)
    labelling = stages["labels"]
    assert labelling["down"] // concept_bytes == 4
    assert labelling["up"] < concept_bytes
    assert labelling["peak_device_bytes"] <= plan.stages["labels"].peak_device_memory
    assert (plan.blocks.outputs < 1000) == (card_bytes < GIB)


def test_a_run_with_targets_decodes_each_label_once(tmp_path):
    module, n = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 10)), 1500
    plan, stages = rehearse(module, torch.randn(n, 5), tmp_path, n_classes=10, targets=np.arange(n) % 10, tol=0.1)
    n_chunks = math.ceil(n / plan.blocks.band) * math.ceil(n / plan.blocks.stripe)
    decoded = {name: stages[name].get("label_chunks_decoded", 0) for name in ("spectrum", "subsets", "context")}
    assert decoded == {"spectrum": n_chunks, "subsets": 0, "context": 0}
