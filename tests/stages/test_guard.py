import numpy as np
import pytest
import torch

from concap_scale.kernels.cpu import labelling
from concap_scale.models import open_model
from concap_scale.stages import open_store
from concap_scale.stages import stage1_guard as guard
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage1_labels import LabelBands
from concap_scale.stages.stage1_tangents import WriteConcepts
from concap_scale.store.manifest import Blocks
from testkit import naive
from tests.store import runs

N = 128
ODD = ["fill_value", "saturated_outputs"]  # The guard is tested on inputs that the earlier checks would refuse.
BLOCKS = Blocks(points=64, model=32, batch=32, band=64, stripe=128, tile=128)


def network(n_outputs=4):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(12, 32), torch.nn.ReLU(), torch.nn.Linear(32, n_outputs))


@pytest.fixture
def points():
    return np.random.default_rng(0).standard_normal((N, 12), np.float32)


@pytest.fixture
def label(tmp_path):
    def stage_one(module, points, **options):
        store = open_store(runs.create(tmp_path / "run", BLOCKS, model=module, data=points, accept=ODD, **options))
        jobs = WriteConcepts(store, open_model(module), Allowance()), LabelBands(store, None, Allowance())
        with store.writing():
            for stage, job in zip(("concepts", "labels"), jobs, strict=True):
                store.begin(stage)
                with job.running():
                    records = [job(block) for block in store.missing(stage)]
        return store.array("labels").read(), np.concatenate(records)

    return stage_one


def doubts(checks, tol=1e-3):
    return guard.faults_of_checks(checks, 1000 + np.arange(len(checks)), len(checks), tol)


@pytest.mark.parametrize("kind", ["plain", "one output", "masked", "far away", "ties", "fewer points"])
def test_sound_labels_raise_no_doubt(label, points, kind):
    module = network(1 if kind == "one output" else 4).requires_grad_(False)
    if kind == "masked":
        module[2].bias[0] = -1e9
    if kind == "far away":
        points += 1000
    if kind == "ties":
        points = (points > 0).astype(np.float32)
        for parameter in module.parameters():
            parameter.copy_(parameter.sign() * (parameter.abs() > 0.15))
    labels, checks = label(module, points, **({"eval_points": 9} if kind == "fewer points" else {}))
    assert checks[:, guard.CHECKED].sum() >= min(guard.FEWEST_LABELS, 8 * min(labels.shape[1], BLOCKS.points))
    assert guard.share_differing(checks) == 0
    assert doubts(checks) == []
    if kind == "ties":
        np.testing.assert_array_equal(labels, naive.labels(module, points))


@pytest.mark.parametrize(("value", "n_outputs"), [(1e10, 4), (9.96921e36, 4), (-1e12, 1)])
@pytest.mark.filterwarnings("ignore:The data has")
def test_a_huge_cell_loses_its_own_row_and_no_other(label, points, value, n_outputs):
    points[3, 0] = value
    labels, checks = label(network(n_outputs), points)
    others = np.ix_(*[np.arange(N) != 3] * 2)
    np.testing.assert_array_equal(labels[others], naive.labels(network(n_outputs), np.delete(points, 3, axis=0)))
    assert "concept at row 1003 of the data" in doubts(checks)[0]


def test_outputs_that_float32_ties_are_named(label, points):
    module = network().requires_grad_(False)
    module[2].bias += 1e7
    assert "rows 1000, 1001, 1002, 1003, 1004 and 123 more" in doubts(label(module, points)[1])[0]


def test_a_fault_in_the_kernel_is_caught(label, points, monkeypatch):
    sound = labelling.Sgemm

    def skips_the_last_class(slopes, offsets):
        return sound(slopes[:, :-1].copy(), offsets[:, :-1].copy())

    monkeypatch.setattr(labelling, "Sgemm", skips_the_last_class)
    labels, checks = label(network(), points)
    expected = naive.labels(network(), points)
    assert guard.share_differing(checks) == pytest.approx((labels != expected).mean(), rel=0.5)
    np.testing.assert_array_equal(checks[:, guard.LOST], labels.diagonal() != expected.diagonal())
    assert "differ from the definition" in doubts(checks)[-1]


@pytest.mark.parametrize(
    ("checked", "differed", "tol", "warns"),
    [
        (256, 1, 1e-9, False),
        (100_000, 3, 1e-9, False),
        (4_000_000, 50, 1e-9, False),
        (2000, 5, 1e-3, True),
        (1_000_000, 100, 1e-3, True),
        (1_000_000, 100, 0.05, False),
        (0, 0, 1e-3, False),
    ],
)
def test_differences_count_when_they_are_neither_chance_nor_harmless(checked, differed, tol, warns):
    checks = np.zeros((1000, 3), np.uint16)
    checks[:, guard.CHECKED], checks[:differed, guard.DIFFERED] = -(-checked // 1000), 1
    assert len(doubts(checks, tol)) == warns


@pytest.mark.parametrize("share", [1e-3, 1e-2, 0.1])
def test_wrong_labels_move_the_capacity_by_no_more_than_is_said(share):
    rng, moved = np.random.default_rng(0), []
    for labels in (np.zeros((150, 600), int), naive.smooth_labels(150, 600), naive.half_window(150)[0]):
        wrong = rng.permutation(labels.size).reshape(labels.shape) < share * labels.size
        before = naive.capacity(labels)
        for instead in (rng.integers(10, 1000, labels.shape), (labels + 1) % 10, 0):
            moved.append(abs(naive.capacity(np.where(wrong, instead, labels)) - before))
    assert 0.5 < max(moved) / guard.bits_at_stake(share, 150) <= 1
