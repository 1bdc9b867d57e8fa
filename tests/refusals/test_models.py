"""What a model returns, what its checkpoint holds, and whether it is still the model of its run."""

import collections
import copy
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from tests.refusals.support import Applied, X, clear, definition, measure, perceptron, refused, trained

Named = collections.namedtuple("Named", "features scores")


def returning(pack):
    def forward(self, x):
        features = self.body(x)
        return pack(features, self.head(features))

    return Applied(forward, body=trained()[:3], head=trained()[3:])


@pytest.mark.parametrize(
    ("pack", "key"),
    [
        (lambda features, logits: (features, logits), 1),
        (lambda features, logits: [features, logits], "-1"),
        (lambda features, logits: (logits, features), 0),
        (lambda features, logits: (features.reshape(-1, 6, 8), logits), 1),
        (lambda features, logits: {"output": features, "class_logits": logits}, "class_logits"),
        (Named, "scores"),
        (Named, 1),
        (lambda features, logits: {"a": features, "b": {"c": logits}}, "b.c"),
    ],
)
def test_one_of_several_outputs_must_be_named(pack, key):
    assert refused(returning(pack)).codes == ("several_outputs",)
    assert clear(returning(pack), output_key=key).bits == definition(trained())
    assert "--output-key is '7'" in str(refused(returning(pack), output_key=7))


@pytest.mark.parametrize(
    "pack",
    [
        lambda features, logits: (logits,),
        lambda features, logits: (logits.mean(), logits, None),
        lambda features, logits: (logits, logits.argmax(1), features.reshape(-1, 6, 8)),
        lambda features, logits: {"features": features, "logits": logits},
    ],
)
def test_outputs_with_only_one_reading_are_clear(pack):
    assert clear(returning(pack)).bits == definition(trained())


def test_an_export_of_a_fixed_batch_has_output_keys_too():
    program = torch.export.export(returning(lambda *both: both), (torch.tensor(X[:5]),))
    assert refused(program).codes == ("several_outputs",)
    assert clear(program, output_key=1).bits == definition(trained())


def test_a_gradient_that_is_cut_is_refused_even_if_it_is_zero():
    model = Applied(lambda self, x: self.net(x.detach()) + 0 * x[:, :1], net=trained())
    assert refused(model).codes == ("gradient_mismatch",)


@pytest.mark.parametrize(
    "beside",
    [
        {"head": nn.Linear(3, 2).state_dict()},
        {"extras": {"calibration": {"weight": torch.ones(3), "bias": torch.zeros(3)}}},
        {"prototypes": torch.ones(5, 3)},
        {"loss_func": collections.OrderedDict(W=nn.Parameter(torch.ones(4, 4)))},
    ],
)
def test_saved_layers_beside_the_model_are_refused_until_a_key_picks_it(tmp_path, beside):
    torch.save({"model": trained().state_dict()} | beside, tmp_path / "last.pt")
    assert refused(perceptron, weights=tmp_path / "last.pt").codes == ("unused_weights",)
    assert clear(perceptron, weights=f"{tmp_path}/last.pt:model").bits == definition(trained())


def test_what_a_training_saves_beside_its_model_is_clear(tmp_path):
    model = copy.deepcopy(trained())
    optimiser = torch.optim.Adam(model.parameters(), 0)
    model(torch.tensor(X)).sum().backward()
    optimiser.step()
    saved = {"opt": optimiser.state_dict(), "best": copy.deepcopy(model.state_dict()), "last": model.state_dict()}
    saved |= {
        "criterion": {"weight": torch.ones(3)},
        "confusion": torch.ones(3, 3),
        "rng": torch.get_rng_state(),
        "val_logits": torch.ones(50, 3),
        "class_weight": torch.ones(3),
    }
    torch.save(saved, tmp_path / "last.pt")
    assert clear(perceptron, weights=tmp_path / "last.pt").bits == definition(trained())


def test_one_of_two_whole_models_must_be_named(tmp_path):
    torch.save({"model": perceptron(), "ema": trained()}, tmp_path / "whole.pt")
    assert refused(tmp_path / "whole.pt", allow_pickle=True).codes == ("several_state_dicts",)
    assert clear(f"{tmp_path}/whole.pt:ema", allow_pickle=True).bits == definition(trained())


def test_a_score_that_numpy_1_saved_needs_no_pickle(tmp_path):
    torch.save({"state_dict": trained().state_dict(), "best": np.float64(0.9)}, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as new, zipfile.ZipFile(tmp_path / "old.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    assert clear(perceptron, weights=tmp_path / "old.pt").bits == definition(trained())


def test_the_first_format_of_torch_needs_allow_pickle(tmp_path):
    with tarfile.open(tmp_path / "first.pth", "w") as archive:
        for name, values in {"storages": [0, []], "tensors": [0], "pickle": [{}]}.items():
            content = b"".join(pickle.dumps(value, 2) for value in values)
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    assert "--allow-pickle" in str(refused(perceptron, weights=tmp_path / "first.pth"))
    assert "holds no tensors" in str(refused(perceptron, weights=tmp_path / "first.pth", allow_pickle=True))


def test_an_edit_that_shows_only_at_late_points_is_not_the_runs_model(tmp_path):
    points = X[np.argsort(X[:, 0])]
    measure(trained(), points, tmp_path)
    edited = Applied(lambda self, x: self.net(x.clamp(max=9).where(x[:, :1] < 1.5, 2 * x)), net=trained())
    assert "gives other outputs" in str(refused(edited, points, out=tmp_path))
    assert measure(Applied(lambda self, x: self.net(x), net=trained()), points, tmp_path).bits == definition(trained())


def test_an_edit_that_changes_only_the_gradient_is_not_the_runs_model(tmp_path):
    def with_branch(change):
        return Applied(lambda self, x: self.a(x) + self.b(change(x)), a=trained(), b=perceptron(seed=1))

    measure(with_branch(torch.detach), out=tmp_path, accept="gradient_mismatch")
    assert "gives other slopes" in str(refused(with_branch(torch.clone), out=tmp_path))


def test_a_branch_that_is_cut_only_at_late_points_is_refused():
    model = Applied(
        lambda self, x: self.a(x) + 10 * (x[:, :1] > 0.3) * self.b(x.detach()), a=trained(), b=perceptron(seed=1)
    )
    assert refused(model, X[np.argsort(X[:, 0])]).codes == ("gradient_mismatch",)


def test_a_network_is_no_optimiser_for_being_called_optimal(tmp_path):
    torch.save({"last": perceptron().state_dict(), "optimal": trained().state_dict()}, tmp_path / "w.pt")
    assert refused(perceptron, weights=tmp_path / "w.pt").codes == ("several_state_dicts",)
    assert clear(perceptron, weights=f"{tmp_path}/w.pt:optimal").bits == definition(trained())
