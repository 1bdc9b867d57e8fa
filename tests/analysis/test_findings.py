"""What a report says first, and what it shows of single points."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.given_runs import open_runs
from concap_scale.analysis.groups import compare_groups
from concap_scale.analysis.reporting import sections
from concap_scale.analysis.reporting.finding import state_finding
from concap_scale.analysis.reporting.page import make_subjects
from concap_scale.analysis.scores import StoredPoints
from concap_scale.progress import ignore
from concap_scale.stages import open_store
from testkit import naive
from tests.store.runs import finished


def lead(trained, bits, groups=None, notes=None):
    """Return the finding for copies of one run that are given these capacities and notes."""
    runs = make_subjects(open_runs(trained.paths[:1] * len(bits), [f"run{i}" for i in range(len(bits))]), groups)
    for run, value, own in zip(runs, bits, notes or [()] * len(bits), strict=True):
        run.result = replace(run.result, bits=value, notes=own)
    return state_finding(runs, compare_groups(groups, np.array(bits), np.zeros(len(bits)), False), None, ["Mine."])


@pytest.mark.parametrize(
    ("bits", "groups", "headline", "sentence"),
    [
        ([3.0], None, "The conceptual capacity of run0 is 3.00 bits.", "as varied as 8 that never agree"),
        ([3.0, 3.2], "aa", "The conceptual capacity of a is 3.10 bits, over 2 runs.", "mean is 1.83 to 4.37"),
        ([3.0, 5.0], None, "Capacity measures 5.00 bits for run1 and 3.00 for run0.", "too few to tell"),
        ([3.0, 3.1, 5.0], "aab", "Capacity measures 5.00 bits for b and 3.05 for a.", "too few to tell"),
        ([3.0, 3.4, 3.1, 3.5], "aabb", "These runs show no clear difference in capacity between b and a.", "More"),
        ([3.0, 3.1, 4.0, 4.1, 4.05, 4.1], "aabbcc", "Capacity is 1.02 bits higher for c than for a.", "2 differ"),
    ],
)
def test_the_finding_claims_what_the_numbers_show(trained, bits, groups, headline, sentence):
    found = lead(trained, bits, groups)
    assert found.headline == headline
    assert sentence in " ".join(found.sentences)


def test_the_interval_belongs_to_the_higher_group_and_every_note_is_given_once(trained):
    bits, notes = [3.0, 3.1, 5.0, 5.2], [("All.", "One."), ("All.",), ("All.", "Two."), ("Two.", "All.")]
    found = lead(trained, bits, "aabb", notes)
    interval = stats.ttest_ind(bits[2:], bits[:2], equal_var=False).confidence_interval()
    assert "difference is {:.2f} to {:.2f}.".format(*interval) in found.sentences[0]
    assert found.notes == ["Mine.", "Every run: All.", "run0: One.", "run2, run3: Two."]


def test_the_agreement_picture_is_a_sample_of_the_matrix_in_class_order(trained):
    positions, values = sections.sample_agreement(StoredPoints(open_store(trained.paths[0])), trained.y)
    assert len(set(positions)) == sections.MOST_CONCEPTS
    assert (np.diff(trained.y[positions]) >= 0).all()
    np.testing.assert_allclose(values, naive.counts(trained.labels[0][positions]) / 400)


def test_a_matrix_of_several_tiles_is_read_from_its_upper_half(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(30, 4))
    np.save(tmp_path / "s.npy", vectors @ vectors.T)
    stored = StoredPoints(open_store(finished(tmp_path / "run", matrix=tmp_path / "s.npy")))
    assert stored.store.manifest.blocks.tile < 30
    unit, (positions, values) = (
        vectors / np.linalg.norm(vectors, axis=1)[:, None],
        sections.sample_agreement(stored, None),
    )
    np.testing.assert_allclose(values, unit[positions] @ unit[positions].T, atol=1e-7)
    np.testing.assert_allclose(stored.measure_agreement(19, ignore), unit @ unit[19], atol=1e-7)


def test_a_thumbnail_is_the_image_of_its_row(tmp_path):
    torch.manual_seed(0)
    pixels = np.random.default_rng(0).integers(0, 2, (50, 3, 4, 5)).astype(np.float32)
    model = nn.Sequential(nn.Flatten(), nn.Linear(60, 8), nn.ReLU(), nn.Linear(8, 2))
    targets = model(torch.from_numpy(pixels - 0.5)).argmax(1)
    result = cs.capacity(model, pixels - 0.5, tmp_path, targets=targets, samples=20, workers=1)
    runs, scores = make_subjects(open_runs(result, ["run"]), None), analysis.examples(result, workers=1)
    galleries = sections.describe_points(runs, None, {"workers": 1})[1].panels[0].galleries
    for gallery, key in zip(galleries, (-scores.share, scores.share, scores.support), strict=True):
        row, first = scores.row[np.argmin(key)], gallery.thumbnails[0]
        assert first.lines[-1] == f"row {row}"
        assert np.array_equal(Image.open(io.BytesIO(first.content)), 255 * pixels[row].transpose(1, 2, 0))
