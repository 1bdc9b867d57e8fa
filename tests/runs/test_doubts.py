"""Whatever casts doubt on a value is kept with the run, and comes back on every later call."""

import functools
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.kernels.cpu import CpuBackend
from tests.runs.test_inputs import X, network
from tests.store.runs import FAST
from tests.store.test_format import FROZEN


def with_bias(model, bias):
    model[-1].bias = nn.Parameter(torch.tensor(bias))
    return model


class Steps(nn.Module):
    def forward(self, x):
        return 50 * x[:, :1].sign() + x[:, :1]


def with_fill_value():
    data = X.copy()
    data[3, 0] = 9.96921e36
    return data


FILLED = {"accept": ["fill_value", "float32_resolution"]}
CASES = {
    "accuracy": (lambda: (network(), X, {"targets": np.arange(40) % 5}), "chance is"),
    "one class": (lambda: (with_bias(network(), [0.0, 0, 99, 0, 0]), X, {}), "every point the same class, 2"),
    "regression": (
        lambda: (network(outputs=1), X, {"targets": np.arange(40) % 7, "accept": "regression_targets"}),
        "as in a regression",
    ),
    "constant concepts": (lambda: (Steps(), X, {}), "only the entropy of the predictions"),
    "a fill value": (lambda: (network(), with_fill_value(), FILLED), "float32 cannot resolve the concept at row 3"),
    "an untrained factory": (
        lambda: (
            lambda: nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 3)),
            X,
            {"accept": "untrained_weights"},
        ),
        "untrained",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_doubt_is_warned_of_once_by_every_call_and_is_in_the_notes(tmp_path, case):
    make, words = CASES[case]
    model, data, options = make()
    first = functools.partial(cs.capacity, model, data, tmp_path, **options, **FAST)
    for call in (first, first, lambda: cs.resume(tmp_path)):
        with pytest.warns(cs.ConcapWarning) as warned:
            result = call()
        assert sum(words in str(warning.message) for warning in warned) == 1
        assert sum(words in note for note in result.notes) == 1
    stored = cs.open_run(tmp_path).result
    assert stored.to_dict()["notes"] == stored.doubts == result.doubts


@pytest.mark.parametrize(("outputs", "rule"), [(5, "the largest of 5 outputs"), (1, "above 0")])
def test_a_sound_run_has_no_doubt_and_states_its_rule(outputs, rule):
    model = network(outputs=outputs)
    model = with_bias(model, (-model(torch.tensor(X)).mean(dim=0)).tolist())
    with warnings.catch_warnings():
        warnings.simplefilter("error", cs.ConcapWarning)
        result = cs.capacity(model, X, **FAST)
    assert (result.notes, result.labels_differing) == ((), 0)
    assert rule in result.decision_rule
    assert rule in str(result)


@pytest.fixture
def faulty_kernel(monkeypatch):
    label = CpuBackend.label

    def wrong(*arguments):
        labels = label(*arguments)
        labels[:, ::4] = labels[:, ::4] == 0
        return labels

    monkeypatch.setattr(CpuBackend, "label", wrong)


def test_wrong_labels_are_refused_after_stage_1_and_a_resume_can_accept_them(faulty_kernel, tmp_path):
    for call in (lambda: cs.capacity(network(), X, tmp_path, **FAST), lambda: cs.resume(tmp_path)):
        with pytest.raises(cs.InputError, match="differ from the definition") as refusal:
            call()
        assert cs.open_run(tmp_path).result is None
    with pytest.warns(cs.ConcapWarning):
        cs.resume(tmp_path, accept=refusal.value.codes)
    result = cs.open_run(tmp_path).result
    assert result.labels_differing == pytest.approx(0.25, abs=0.05)
    assert "labels_differ" in result.accepted and "labels_differ" in result.doubt_codes


def test_a_run_of_format_1_keeps_the_guards_doubt_too(faulty_kernel, tmp_path):
    with pytest.warns(cs.ConcapWarning):
        cs.resume(shutil.copytree(FROZEN / "half", tmp_path / "half"))
    assert any("differ from the definition" in note for note in cs.open_run(tmp_path / "half").result.notes)


def warned_of(call):
    """Return what the call returns, and the warnings of a fill value that it gives."""
    with pytest.warns(cs.ConcapWarning) as warned:
        found = call()
    return found, [str(warning.message) for warning in warned if "cannot resolve the concept" in str(warning.message)]


@pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
def test_analyses_repeat_the_doubts_of_their_runs_by_name(tmp_path):
    runs = [cs.capacity(network(), with_fill_value(), tmp_path / name, **FILLED, **FAST) for name in "ab"]
    compared, (said,) = warned_of(lambda: cs.analysis.compare(runs, workers=1))
    swept, (again,) = warned_of(lambda: cs.analysis.sweep(runs, [20], repeats=1, workers=1))
    assert compared.notes == swept.notes == tuple(f"a, b: {message}" for message in runs[0].doubts)
    assert said == again in compared.notes
    assert warned_of(lambda: cs.divergence(*runs, workers=1))[1] == [said]
    page = cs.analysis.report(runs, tmp_path / "page.html", comparison=compared, sweep=swept, examples=False)
    assert page.read_text().count("cannot resolve the concept") == 1


def test_a_history_names_the_doubts_of_its_measurements(tmp_path):
    torch.save(network().state_dict(), tmp_path / "step1.pt")
    tracker = cs.Tracker(with_fill_value(), tmp_path / "loop", **FILLED, **FAST)
    for name, folder, call in [
        ("step 1", "loop", lambda: tracker.measure(network(), 1)),
        (
            "step1.pt",
            "out",
            lambda: cs.analysis.track(network(), tmp_path, with_fill_value(), tmp_path / "out", **FILLED, **FAST),
        ),
    ]:
        _, (said,) = warned_of(call)
        history = cs.analysis.open_history(tmp_path / folder)
        assert said.startswith(f"{name}: ")
        assert history.doubts.count(said) == history.to_dict()["notes"].count(said) == 1


@pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
def test_choosing_the_state_dict_settles_that_doubt_alone(tmp_path):
    state, file, out = network().state_dict(), tmp_path / "c.pt", tmp_path / "run"
    torch.save({"model": state, "ema": {name: 2 * value for name, value in state.items()}}, file)
    measure = functools.partial(
        cs.capacity, network(), with_fill_value(), out, accept=[*FILLED["accept"], "several_state_dicts"], **FAST
    )
    choice, *others = first = measure(weights=file).doubts
    assert "FILE:KEY" in choice
    assert others
    with pytest.raises(cs.InputError, match="other inputs"):
        measure(weights=f"{file}:ema")
    assert cs.resume(out).doubts == measure(weights=file).doubts == first
    assert measure(weights=f"{file}:model").doubts == cs.open_run(out).result.doubts == tuple(others)
    assert choice in measure(weights=file).doubts
