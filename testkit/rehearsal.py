"""Runs a whole job on the stand-in GPU, in this process, and says what each stage cost the host."""

import contextlib
import time
from collections import Counter, defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np

import concap_scale as cs
from concap_scale.cluster import pool
from concap_scale.cluster.node import gpu_topology
from concap_scale.runs import pipeline
from concap_scale.stages.stage1_guard import Guard
from concap_scale.stages.stage2_stripes import Implicit
from concap_scale.store.arrays import ChunkedArray
from testkit.stand_in import Card, standing_in

MADE_UP = ["labels_differ", "float32_resolution"]  # The guard does its work, and of course finds the labels wrong.


def with_a_spectrum(backend, card):
    """Return the backend's product, with an answer that a solver accepts: that of eigenvalues which fall as a power."""
    multiply = backend.multiply_stripes

    def answer(stripes, vectors):
        n_points = []
        product = multiply((n_points.append(stripe.n_points) or stripe for stripe in stripes), vectors)
        with card.own_time():
            eigenvalues = np.arange(1, len(vectors) + 1.0) ** -1.2
            scale = len(vectors) * sum(n_points) / eigenvalues.sum()
            return np.multiply(vectors, scale * eigenvalues[:, None], out=product)

    return answer


def rehearse(model, data, out, *, n_classes, card_bytes=80 * 10**9, memory=16 * 10**9, **options):
    """Return the plan, and each stage's counts, device peak and host's core-seconds, which leave out the launches."""
    card, stages, plans = Card(card_bytes, n_classes), defaultdict(Counter), []
    topology = replace(gpu_topology(1, memory), device_memory=card_bytes)
    timed, read_chunk, lost = pipeline.Pipeline._timed, ChunkedArray.read_chunk, Guard.lost

    @contextlib.contextmanager
    def counted(self, name):
        plans.append(self.plan)
        before, start, card.peak = card.counts.copy(), time.process_time(), card.used
        with timed(self, name):
            yield
        spent = card.counts - before
        spent["host_seconds"] = time.process_time() - start - spent.pop("seconds", 0)
        stages[name].update(spent)
        stages[name]["peak_device_bytes"] = max(stages[name]["peak_device_bytes"], card.peak)

    def decode(self, index):
        card.add(label_chunks_decoded=self.path.name == "labels")
        return read_chunk(self, index)

    def lost_with_sound_labels(self, at_centre, climb, predicted, labelled, definition):
        return lost(self, at_centre, climb, predicted, predicted, definition)

    with (
        standing_in(card) as backend,
        mock.patch.object(backend, "multiply_stripes", with_a_spectrum(backend, card)),
        mock.patch.object(Implicit, "dense", lambda self: np.eye(self.size) / self.size),
        mock.patch.object(pool, "local_topology", lambda _: topology),
        mock.patch.object(pool.Pool, "in_this_process", True),
        mock.patch.object(pipeline, "check_workers", lambda pool, store, model, *_: model),
        mock.patch.object(pipeline.Pipeline, "_timed", counted),
        mock.patch.object(ChunkedArray, "read_chunk", decode),
        mock.patch.object(Guard, "lost", lost_with_sound_labels),
    ):
        cs.capacity(model, data, out, accept=MADE_UP, similarity="implicit", solver="lanczos", **options)
    return plans[0], {name: dict(counts) for name, counts in stages.items()}
