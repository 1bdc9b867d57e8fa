import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from concap_scale import factories
from concap_scale.errors import InputError
from concap_scale.models import open_model, saved_step
from concap_scale.remarks import collecting_remarks
from tests.models.support import NO_DOUBTS, assert_measures, perceptron

pytestmark = NO_DOUBTS

RAW, AVERAGED = perceptron(1).state_dict(), perceptron(2).state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        ({"state_dict_ema": AVERAGED, "state_dict": RAW}, "state_dict_ema"),
        ({"model": RAW, "ema": {"decay": 0.9, "shadow": AVERAGED}}, "ema.shadow"),
        (RAW | under("averaged.", AVERAGED), "averaged"),
        (
            {"state_dict": under("ema.module.", AVERAGED) | under("model.", RAW) | {"ema.n_averaged": torch.tensor(9)}},
            "state_dict.ema",
        ),
    ],
)
def test_other_state_dicts_are_named_and_a_key_picks_one(tmp_path, monkeypatch, saved, key):
    torch.save(saved, tmp_path / "last.pt")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"FILE:{key}"):
        open_model(perceptron, "last.pt")
    with collecting_remarks() as remarks:
        assert_measures(open_model(perceptron, "last.pt"), perceptron(1))
    assert [fault.code for fault in remarks.faults] == ["several_state_dicts"]
    recorded = str(Path(f"last.pt:{key}").expanduser().absolute())
    monkeypatch.chdir("/")
    assert_measures(open_model(perceptron, recorded), perceptron(2))
    with pytest.raises(InputError, match=f"no state dict under 'best'.*{key}"):
        open_model(perceptron, f"{tmp_path}/last.pt:best")


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        ({"state_dict": RAW, "copy": dict(RAW)}, None),
        ({"generator": RAW, "critic": nn.Linear(3, 1).state_dict()}, "(2): critic.weight, critic.bias."),
        ({"model": RAW, "optimizer": {"state": dict(enumerate([AVERAGED]))}}, "(9): 9 under optimizer."),
        (under("model.", RAW) | {"criterion.weight": torch.ones(3), "ce.pos_weight": torch.ones(3)}, "ce.pos_weight"),
        (RAW | {"loss_fn.centres": torch.ones(3, 8)}, "(1): loss_fn.centres."),
    ],
)
def test_what_is_saved_beside_the_weights_is_named_but_not_doubted(saved, named):
    with collecting_remarks() as remarks:
        assert_measures(open_model(perceptron, saved), perceptron(1))
    assert [named in text for text in remarks.notes] == ([] if named is None else [True])


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize("name", ["geometric.weight", "gloss_norm.bias", "metric.weight"])
def test_a_layer_whose_name_sounds_like_training_is_refused(prefix, name):
    stray = torch.ones(4, 4) if name.endswith("weight") else torch.ones(4)
    for saved in (under(prefix, RAW | {name: stray}), under(prefix, RAW) | {name: stray}):
        with pytest.raises(InputError, match=f"hold {name}"):
            open_model(perceptron, saved)


def test_a_stray_tensor_is_named_wherever_it_lies():
    rng = np.random.default_rng(0)
    names = ["extra", "0.extra", "loss.scale", "symmetric.weight", "optim_gain", "module.head.bias", "ema.3.weight"]
    outcomes = set()
    for _ in range(100):
        state = under(rng.choice(["", "model.", "module.", "_orig_mod.net."]), RAW)
        saved = [state, {"state_dict": state}, {"run": {"model": state, "more": {}}, "log": [{}]}][rng.integers(3)]
        places = [state, saved, *([saved["run"]["more"], saved["log"][0]] if "run" in saved else [])]
        name = str(rng.choice(names))
        places[rng.integers(len(places))][name] = torch.ones([(), (3,), (3, 8)][rng.integers(3)])
        with collecting_remarks() as remarks, warnings.catch_warnings(action="ignore"):
            try:
                loaded = open_model(perceptron, saved).build().module.state_dict()
                assert all(torch.equal(loaded[key], value) for key, value in RAW.items())
                outcome, said = "noted", remarks.notes
            except InputError as error:
                outcome, said = "refused", [str(error)]
        assert name.removeprefix("module.") in " ".join(said)
        outcomes.add(outcome)
    assert outcomes == {"noted", "refused"}


def test_the_wrappers_of_fsdp_at_any_depth():
    inner = "._fsdp_wrapped_module._checkpoint_wrapped_module."
    saved = under("_fsdp_wrapped_module.", {key.replace(".", inner): value for key, value in RAW.items()})
    assert_measures(open_model(perceptron, saved), perceptron(1))


def test_a_distributed_checkpoint(tmp_path, recwarn):
    import torch.distributed.checkpoint as dcp

    moments = {"state": {"0.weight": {"exp_avg": torch.ones(8, 6, dtype=torch.bfloat16)}}}
    dcp.save({"app": {"model": RAW, "optim": moments, "args": Path("a")}}, checkpoint_id=tmp_path, no_dist=True)
    recwarn.clear()
    for spec in (tmp_path, f"{tmp_path}:model", tmp_path / "__0_0.distcp"):
        with collecting_remarks() as remarks:
            assert_measures(open_model(perceptron, spec), perceptron(1))
        assert "app.optim.state.0.weight.exp_avg" in remarks.notes[0]
    assert not recwarn.list
    (tmp_path / "__0_0.distcp").unlink()
    with pytest.raises(InputError, match=r"__0_0\.distcp.*every rank"):
        open_model(perceptron, tmp_path)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match=r"builtins\.print.*could run code"):
        open_model(perceptron, tmp_path)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(InputError, match=r"no \.metadata"):
        open_model(perceptron, tmp_path)


def test_a_part_of_a_larger_network_needs_its_key(tmp_path):
    torch.save(under("body.", RAW) | under("head.", nn.Linear(3, 2).state_dict()), tmp_path / "a:b.pt")
    with pytest.raises(InputError, match=r"add head\.weight.*FILE:body"):
        open_model(perceptron, tmp_path / "a:b.pt")
    assert_measures(open_model(perceptron, f"{tmp_path}/a:b.pt:body"), perceptron(1))


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.detach().T)])
def test_unequal_values_for_tied_weights_are_refused(tie):
    def build(tie=tie):
        module = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        module[2].weight = tie(module[0].weight)
        return module

    with pytest.raises(InputError, match=r"ties 0\.weight, 2\.weight"):
        open_model(build, build(lambda weight: nn.Parameter(2 * weight.detach())).state_dict())
    tied = build()
    assert_measures(open_model(build, tied.state_dict()), tied)


def test_sharded_safetensors(tmp_path):
    files = {key: f"model-0000{1 + key.startswith('3')}-of-00002.safetensors" for key in RAW}
    for name in set(files.values()):
        safetensors.torch.save_file({key: RAW[key] for key in RAW if files[key] == name}, tmp_path / name)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert_measures(open_model(perceptron, index), perceptron(1))
    with pytest.raises(InputError, match=r"one shard.*index\.json"):
        open_model(perceptron, tmp_path / files["0.bias"])
    (tmp_path / files["3.bias"]).unlink()
    with pytest.raises(InputError, match="00002-of-00002"):
        open_model(perceptron, index)


def test_a_factory_on_the_meta_device():
    def on_meta(with_table=False):
        with torch.device("meta"):
            module = perceptron()
            if with_table:
                module.register_buffer("table", torch.ones(2), persistent=False)
        return module

    for given in (on_meta, on_meta()):
        assert_measures(open_model(given, RAW), perceptron(1))
    with pytest.raises(InputError, match="Give --weights"):
        open_model(on_meta)
    with pytest.raises(InputError, match="table is on the meta device"):
        open_model(on_meta, RAW, model_args={"with_table": True})


def test_the_step_of_a_checkpoint(tmp_path):
    path = tmp_path / "c.pt"
    for saved, step in [
        ({"epoch": 2, "global_step": 600, "state_dict": RAW}, 600),
        ({"step": torch.tensor(0), "model": RAW}, 0),
        (RAW, None),
        ({"global_step": 5, "model": perceptron()}, None),  # Reading it would unpickle a class.
    ]:
        torch.save(saved, path)
        assert saved_step(path) == step
    assert saved_step(tmp_path / "absent.pt") is None


def test_model_arguments_are_literals_or_text():
    texts = ["width=64", "rate=1e-3", "sizes=(2, 3)", "act=relu", "bias=false", "tag='7'", "x=print(1)", "y=a=b", "z="]
    found = factories.parse_model_args(texts)
    assert list(found.values()) == [64, 1e-3, (2, 3), "relu", False, "7", "print(1)", "a=b", ""]
    assert factories.parse_model_args(f"{name}={value!r}" for name, value in found.items()) == found
    for wrong, message in [(["width"], "NAME=VALUE"), (["a=1", "a=2"], "twice"), (["a=[relu]"], "literal")]:
        with pytest.raises(InputError, match=message):
            factories.parse_model_args(wrong)


def test_model_arguments_reach_the_factory():
    wide = perceptron(3, width=11)
    assert_measures(open_model("tests.models.support:perceptron", wide.state_dict(), model_args={"width": 11}), wide)
    for model, arguments, message in [
        (perceptron, {"wdith": 11}, "'wdith'.*It takes seed, width"),
        ("torch.nn:Linear", {"in_features": 6}, "missing.*out_features.*--model-arg"),
        (wide, {"width": 11}, "already built"),
    ]:
        with pytest.raises(InputError, match=message):
            open_model(model, model_args=arguments)


def test_references_reopen_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned").mkdir()
    for spec, expected in [
        ("hf:tuned", f"hf:{tmp_path}/tuned"),
        ("hf:microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("hf:gpt2", "hf:gpt2"),
        ("net.py:build", f"{tmp_path}/net.py:build"),
        (Path("net.pt2"), f"{tmp_path}/net.pt2"),
    ]:
        assert factories.reference(spec) == expected == factories.reference(expected)
    (tmp_path / "hf.py").touch()
    assert factories.reference("hf:build") == f"{tmp_path}/hf.py:build"
