import itertools
import json
import shutil
import warnings

import numpy as np
import pytest

import concap_scale as cs
from concap_scale.store.manifest import Blocks
from concap_scale.store.metadata import Damaged
from testkit import naive
from testkit.forks import Command
from tests.store import runs
from tests.store.runs import HARMS, chunks, contents, faults, flip, repair, work

TILES = {f"similarity {block}" for block in range(6)}
SECOND_BAND = {"labels 1", "similarity 1", "similarity 2", "similarity 4"}
SOLVED = {"exact/result", "exact-classes/result", *runs.CONTEXT}
BANDS = {"labels 0", "labels 1", "labels 2"}
WIDE = Blocks(points=1, model=1, batch=1, band=256, stripe=256, tile=256)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return runs.Files.make(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def originals(tmp_path_factory, files):
    """Finished runs that between them have every array and every kind of record."""
    folder = tmp_path_factory.mktemp("originals")
    np.save(folder / "labels.npy", naive.smooth_labels(500, 60))
    np.save(folder / "matrix.npy", naive.counts(naive.smooth_labels(runs.N, 30)).astype(float))
    np.save(folder / "zeros.npy", np.vstack([np.zeros((32, 40), int), naive.smooth_labels(8, 40)]))
    iterative = {"blocks": WIDE, "labels": folder / "labels.npy", "similarity": "implicit", "tol": 0.01, "seed": 3}
    kinds = {
        "model": files.options(targets=files.targets),
        "layer": files.options(layer="0", keep_concepts=False),
        "matrix": {"matrix": folder / "matrix.npy"},
        "zeros": {"labels": folder / "zeros.npy"},
        "lanczos": iterative | {"solver": "lanczos"},
        "randomized": iterative | {"solver": "randomized", "rank": 4},
    }
    return {kind: runs.finished(folder / kind, **options) for kind, options in kinds.items()}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals[kind], tmp_path / kind)


@pytest.mark.parametrize("kind", ["model", "layer", "matrix", "randomized"])
def test_verify_names_any_file_however_it_is_harmed(copy_of, kind):
    run = copy_of(kind)
    sound = contents(run, journal=False)
    assert faults(run) == []
    # The last chunk of every array meets every harm; the other files one each.
    last = {name.partition("/c/")[0]: name for name in sorted(sound) if "/c/" in name and "step" not in name}
    in_turn = itertools.cycle(HARMS)
    for name in sorted(sound):
        harms = HARMS if name in last.values() and "class" not in name else [next(in_turn)]
        for harm in harms:
            HARMS[harm](run / name)
            if name.endswith("zarr.json") and harm == "flipped":
                flip(run / name, 0)  # as well: a float's last digit can change without changing the float
            assert faults(run) == [name], harm
            (run / name).write_bytes(sound[name])


@pytest.mark.parametrize(
    ("kind", "file", "harm", "again"),
    [
        ("model", "indices/c/0", "flipped", {"indices 0"}),
        ("model", "eval_indices/c/0", "deleted", {"indices 0"}),
        ("model", "points/c/0/0", "truncated", {"points 0"}),
        ("model", "targets/c/0", "empty", {"targets 0"}),
        ("model", "concepts/weights/c/2/0/0", "flipped", {"concepts 2", *SECOND_BAND, *SOLVED}),
        ("model", "concepts/bias/c/3/0", "zeroed", {"concepts 3", *SECOND_BAND, *SOLVED}),
        ("model", "predictions/c/2", "deleted", {"concepts 2", *SECOND_BAND, *SOLVED}),
        ("model", "labels/c/1/0", "truncated", SECOND_BAND | SOLVED),
        ("model", "finished/labels/c/1", "deleted", SECOND_BAND | SOLVED),
        ("model", "similarity/c/0/2", "flipped", {"similarity 3", *SOLVED}),
        ("model", "spectrum/exact/result/eigenvalues/c/0", "flipped", {"exact/result"}),
        ("model", "spectrum/exact-split1/result/zarr.json", "deleted", {"exact-split1/result"}),
        ("model", "labels/zarr.json", "empty", set()),
        ("model", "zarr.json", "deleted", set()),
        ("model", "zarr.json", "truncated", set()),
        ("model", "finished/zarr.json", "zeroed", set()),
        ("model", "spectrum/exact/zarr.json", "deleted", set()),
        ("layer", "features/c/1/0", "empty", {"features 1", *BANDS, *TILES, "exact/result", *runs.CONTEXT}),
        ("layer", "predictions/c/1", "flipped", {*SECOND_BAND, "exact/result", *runs.CONTEXT}),
        ("matrix", "matrix/c/1/2", "deleted", {"matrix 1"}),
        *[("zeros", "labels/c/1/0", harm, {"labels 1"}) for harm in HARMS],
        ("lanczos", "spectrum/lanczos-seed3/batch0-step1/basis/c/0/0", "flipped", set()),
        ("lanczos", "spectrum/lanczos-seed3/result/zarr.json", "empty", {"lanczos-seed3/result"}),
        ("lanczos", "control/zarr.json", "truncated", set()),
    ],
)
@pytest.mark.filterwarnings("ignore:The run has lost its control record")
def test_repair_does_the_block_and_its_dependents_and_no_more(originals, copy_of, kind, file, harm, again):
    run, expected = copy_of(kind), cs.open_run(originals[kind]).result
    HARMS[harm](run / file)
    assert faults(run) == [file]
    with work() as done:
        result = repair(run)
    assert sorted(done) == sorted(again)
    assert (result.bits, result.separation, result.solver) == (expected.bits, expected.separation, expected.solver)
    assert chunks(run) == chunks(originals[kind])
    assert faults(run) == []
    assert cs.open_run(run).status()["state"] == "finished"


@pytest.mark.parametrize(
    ("stage", "file", "harm"),
    [
        ("concepts", "points/c/0/0", "flipped"),
        ("labels", "concepts/weights/c/4/0/0", "deleted"),
        ("similarity", "labels/c/2/0", "empty"),
        ("spectrum", "similarity/c/1/2", "truncated"),
        ("spectrum", "targets/c/0", "zeroed"),
    ],
)
def test_a_resume_that_meets_damage_repairs_it(originals, files, tmp_path, stage, file, harm):
    run = runs.interrupt(runs.create(tmp_path / "run", **files.options(targets=files.targets)), stage, 0)
    HARMS[harm](run / file)
    with pytest.warns(cs.ConcapWarning, match=file):
        assert cs.resume(run).bits == cs.open_run(originals["model"]).result.bits
    assert chunks(run) == chunks(originals["model"])


@pytest.mark.parametrize("whole", [False, True])
def test_a_lost_step_costs_that_step_and_the_later_ones(originals, copy_of, whole):
    run = copy_of("lanczos")
    folder = run / "spectrum" / "lanczos-seed3"
    later = sorted(f"{folder.name}/{path.name}" for path in folder.glob("batch0-step[2-9]"))
    assert len(later) > 1
    shutil.rmtree(folder / "result")
    shutil.rmtree(folder / "batch0-step2") if whole else flip(folder / "batch0-step2/coefficients/c/0/0")
    with work() as done, warnings.catch_warnings(action="ignore", category=cs.ConcapWarning):
        assert cs.resume(run).bits == cs.open_run(originals["lanczos"]).result.bits
    assert done == [*later, f"{folder.name}/result"]


def test_a_finished_run_that_lost_whole_folders_is_not_called_sound(originals, copy_of):
    run = copy_of("model")
    for folder in ("spectrum/exact-classes", "similarity", "finished/similarity"):
        shutil.rmtree(run / folder)
    assert {"spectrum/exact-classes/result/zarr.json", "similarity/c/2/2"} < set(faults(run))
    repair(run)
    assert contents(run, journal=False).keys() == contents(originals["model"], journal=False).keys()


def test_a_lost_tile_marker_is_made_good_by_a_plain_resume(copy_of):
    run = copy_of("model")
    (run / "finished/similarity/c/4").rename(run / "finished/similarity/c/44")
    assert cs.open_run(run).status()["state"] == "stopped"
    with work() as done:
        cs.resume(run)
    assert done == ["similarity 4"]
    assert cs.open_run(run).status()["state"] == "finished"


def test_readers_point_to_repair(copy_of):
    run = copy_of("model")
    flip(run / "spectrum/exact/result/eigenvalues/c/0")
    (run / "labels/c/0/0").unlink()
    with pytest.raises(Damaged, match=r"eigenvalues/c/0 fails its checksum.*--repair"):
        cs.open_run(run).status()
    with pytest.raises(cs.InputError, match=r"labels/c/0/0 is missing.*--repair"):
        cs.open_run(run).array("labels")


def test_a_run_without_a_journal_still_has_its_result(originals, copy_of):
    run = copy_of("lanczos")
    shutil.rmtree(run / "control")
    assert faults(run) == []
    with work() as done:
        assert cs.open_run(run).result.bits == cs.resume(run).bits == cs.open_run(originals["lanczos"]).result.bits
    assert not done


def test_an_unfinished_run_says_that_its_control_record_is_lost(files, originals, tmp_path):
    run = runs.create(tmp_path / "run", **files.options())
    flip(run / "control/zarr.json", 0)
    with (
        pytest.warns(cs.ConcapWarning, match="lost its control record"),
        pytest.raises(cs.InputError, match="Repeat the"),
    ):
        cs.resume(run)
    assert cs.capacity(out=run, **files.options()).bits == cs.open_run(originals["model"]).result.bits


def test_both_manifests_damaged_is_refused_and_nothing_is_touched(copy_of, files):
    run = copy_of("model")
    for file in ("zarr.json", "finished/zarr.json"):
        (run / file).write_text((run / file).read_text().replace('"tile": 16', '"tile": 32'))
    before = contents(run)
    with pytest.raises(cs.InputError, match=r"manifest .* is damaged"):
        cs.capacity(out=run, **files.options())
    assert contents(run) == before


def test_repair_gives_up_nothing_until_the_model_is_at_hand(files, originals, tmp_path):
    run, options = tmp_path / "run", {"model": files.module(), "data": files.folder / "x.npy"}
    cs.resume(runs.create(run, **options), model=options["model"])
    flip(run / "points/c/0/0")
    repair(run)  # points need no model
    flip(run / "concepts/bias/c/0/0")
    before = contents(run, journal=False)
    with pytest.raises(cs.InputError, match="still needs its model"):
        repair(run)
    assert cs.resume(run).bits == cs.open_run(originals["model"]).result.bits
    assert contents(run, journal=False) == before
    cs.resume(run, model=options["model"])
    assert faults(run) == []


def test_damage_that_cannot_be_repaired_stops_only_the_work_that_needs_it(files, originals, tmp_path):
    run = runs.interrupt(runs.create(tmp_path / "run", **files.options(data=files.points)), "similarity", 0)
    flip(run / "labels/c/0/0")
    (run / "finished/points/c/1").write_bytes(b"")
    with pytest.warns(cs.ConcapWarning, match="labels/c/0/0"):
        assert cs.resume(run).bits == cs.open_run(originals["model"]).result.bits
    assert faults(run) == ["finished/points/c/1"]


def test_the_verify_command(originals, copy_of):
    run = copy_of("model")
    flip(run / "labels/c/2/0")
    found = Command("verify", run).wait()
    assert (found.status, found.stdout) == (1, "labels/c/2/0 fails its checksum\n")
    repaired = Command("verify", run, "--repair", "--json").wait()
    assert repaired.status == 0
    assert json.loads(repaired.stdout)["result"]["bits"] == cs.open_run(originals["model"]).result.bits
    found = Command("verify", run).wait()
    assert (found.status, found.stdout) == (0, "No damage found.\n")
