"""A refusal comes before any work, names every fault, and has one way on, which the run remembers."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.store.older import current_inputs
from tests.frozen import frozen_folder
from tests.refusals.support import PIXELS, X, Y, definition, measure, refused, trained

pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning", "ignore:.*torch.jit")


def squashed():
    return nn.Sequential(trained(), nn.Softplus())


def test_one_message_names_every_fault_and_nothing_is_written(tmp_path):
    error = refused(squashed(), PIXELS, out=tmp_path / "run", targets=Y + 1)
    assert set(error.codes) == {"saturated_outputs", "unscaled_images", "class_numbers"}
    assert all(f"--accept {code}" in str(error) for code in error.codes)
    assert not (tmp_path / "run").exists()
    assert refused(squashed(), PIXELS, accept="unscaled_images").codes == ("saturated_outputs",)


def test_an_unknown_code_is_refused():
    assert "not 'sigmoid'" in str(refused(trained(), accept="sigmoid"))


def test_an_accepted_input_is_measured_as_it_is_and_the_run_says_so(tmp_path):
    result = measure(squashed(), out=tmp_path / "run", accept=["saturated_outputs"])
    assert result.bits == definition(squashed())
    shutil.rmtree(tmp_path / "run/control")
    for again in (cs.open_run(tmp_path / "run").result, measure(squashed(), out=tmp_path / "run")):
        assert again.accepted == again.doubt_codes == ("saturated_outputs",)
        assert "despite  saturated_outputs" in str(again)
    assert "saturated_outputs" in cs.analysis.report(result, tmp_path / "page.html", examples=False).read_text()


def test_the_commands_take_the_flag_and_a_plan_only_warns(concap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", PIXELS)
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(6, 3)\n")
    job = ["--model", "net.py:build", "--data", "x.npy", "--out", "run"]
    accepting = ["--accept", "untrained_weights", "--accept", "unscaled_images"]
    assert concap("run", *job)[0] == concap("submit", *job, "--dry-run")[0] == 2
    with warnings.catch_warnings(action="always"):
        status, _, said = concap("plan", *job)
    assert status == 0 and "A run would be refused" in said
    assert "--accept unscaled_images" in concap("submit", *job, *accepting, "--dry-run")[1]
    status, out, _ = concap("run", *job, *accepting, "--json")
    assert (status, json.loads(out)["accepted"]) == (0, ["untrained_weights", "unscaled_images"])


@pytest.fixture
def doubted(tmp_path, monkeypatch):
    """Runs that release 0.2.0 made of inputs that are now refused, and the values that it found for them."""
    shutil.copytree(frozen_folder("format-3-doubted"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "bits.json").read_text())


@pytest.mark.parametrize(
    ("name", "code"), [("sigmoid", "saturated_outputs"), ("branch", "bypassed_layer"), ("recurrent", "bypassed_layer")]
)
def test_a_stored_run_of_a_refused_input_resumes_with_its_value_and_shows_the_fault(doubted, name, code):
    result = cs.resume(name, model=f"inputs.py:{name}", workers=1)
    assert result.bits == pytest.approx(doubted[name], abs=1e-3)
    assert cs.open_run(name).result.doubt_codes.count(code) == 1


def test_a_stored_run_is_continued_by_its_command_only_if_that_release_had_doubted_it(doubted):
    assert measure("inputs.py:sigmoid", "x.npy", "sigmoid").bits == pytest.approx(doubted["sigmoid"], abs=1e-3)
    assert refused("inputs.py:branch", "x.npy", out="branch", layer="branch").codes == ("bypassed_layer",)
    assert "the layer's outputs" in str(refused("inputs.py:recurrent", "x.npy", out="recurrent", layer="rnn"))


def test_a_stored_run_of_a_script_resumes_without_allow_pickle(tmp_path):
    from concap_scale.settings import Inputs

    torch.jit.script(trained()).save(tmp_path / "script.pt")
    document = Inputs(model=str(tmp_path / "script.pt"), data=X).to_document()
    assert not Inputs.from_document(current_inputs(document)).allow_pickle
    del document["output_key"]
    assert Inputs.from_document(current_inputs(document)).allow_pickle
