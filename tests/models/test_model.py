import argparse
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from concap_scale.errors import InputError
from concap_scale.factories import reference
from concap_scale.models import check_model, open_model
from concap_scale.remarks import collecting_remarks

pytestmark = [
    pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning"),
    pytest.mark.filterwarnings("ignore:.*(torch.jit|weight_norm)"),
]

X = np.random.default_rng(0).standard_normal((5, 4), np.float32)


def build():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 3))


@pytest.fixture
def trained():
    torch.manual_seed(7)
    module = build()
    module(torch.tensor(X))
    return module.half().float()  # values that half precision holds exactly


def assert_same(model, module):
    expected = open_model(module)
    found = pickle.loads(pickle.dumps(model)).build().tangents(X)
    np.testing.assert_allclose(found.weights, expected.build().tangents(X).weights, atol=1e-6)
    assert check_model(model, X).weights_fingerprint == check_model(expected, X).weights_fingerprint


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed(state, "model."), "epoch": 3},
        lambda state: {"model": prefixed(state, "module."), "args": argparse.Namespace(lr=1), "best": np.float64(1)},
        lambda state: {"student": prefixed(state, "_orig_mod.module."), "optimizer": {"state": {0: {"m": state}}}},
        lambda state: {key: value.half() if value.is_floating_point() else value for key, value in state.items()},
    ],
)
def test_weights_as_people_save_them(tmp_path, trained, pack):
    torch.save(pack(trained.state_dict()), tmp_path / "w.pt")
    assert_same(open_model(build, tmp_path / "w.pt"), trained)


def test_safetensors_with_tied_weights(tmp_path):
    def tied():
        module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        module[2].weight = module[0].weight
        return module

    module = tied()
    safetensors.torch.save_model(module, str(tmp_path / "w"))
    assert_same(open_model(tied, tmp_path / "w"), module)


def test_modules_in_memory(trained):
    for module in (nn.DataParallel(trained), torch.jit.script(trained), lambda: trained):
        assert_same(open_model(module), trained)
    assert_same(open_model(build(), trained.state_dict()), trained)
    assert trained.training and trained[0].weight.requires_grad
    fingerprint = check_model(open_model(trained), X).weights_fingerprint
    assert check_model(open_model(trained.half()), X).weights_fingerprint == fingerprint
    trained[1].running_mean += 1
    assert check_model(open_model(trained), X).weights_fingerprint != fingerprint


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_normalised_weights(norm):
    module = norm(nn.Linear(4, 3))
    expected = module.eval()(torch.tensor(X)).detach()
    for model in (open_model(module), open_model(lambda: norm(nn.Linear(4, 3)), module.state_dict())):
        np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).build().forward(X)[0], expected, atol=1e-5)
    assert torch.equal(module(torch.tensor(X)), expected)


def test_lazy_layers_take_their_shape_from_the_weights():
    module = nn.Linear(4, 3)
    assert_same(open_model(lambda: nn.LazyLinear(3), module.state_dict()), module)
    with pytest.raises(InputError, match="no values yet"):
        open_model(lambda: nn.LazyLinear(3))


def test_torchscript_files(tmp_path, trained):
    torch.jit.script(trained).save(tmp_path / "script.pt")
    torch.jit.trace(trained.eval(), torch.tensor(X)).save(tmp_path / "trace.pt")
    for name in ("script.pt", "trace.pt"):
        assert_same(open_model(tmp_path / name, allow_pickle=True), trained)
        with pytest.raises(InputError, match="--allow-pickle"):
            open_model(tmp_path / name)
    with pytest.raises(InputError, match="TorchScript"):
        open_model(tmp_path / "script.pt", layer="0", allow_pickle=True)
    with pytest.raises(InputError, match="--input-shape"):
        check_model(open_model(tmp_path / "script.pt", allow_pickle=True), X[:, :3])


@pytest.mark.parametrize("dynamic", [True, False])
def test_exported_programs(tmp_path, trained, dynamic):
    shapes = [{0: torch.export.Dim("batch")}] if dynamic else None
    program = torch.export.export(trained.eval(), (torch.tensor(X[:2]),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    assert_same(open_model(tmp_path / "m.pt2" if dynamic else program, allow_pickle=dynamic), trained)
    with pytest.raises(InputError, match="--layer"):
        open_model(tmp_path / "m.pt2", layer="0", allow_pickle=True)
    with pytest.raises(InputError, match="--allow-pickle"):
        open_model(tmp_path / "m.pt2")


@pytest.mark.parametrize("batch", [torch.export.Dim("b", min=3, max=4), 2 * torch.export.Dim("half")])
def test_an_export_runs_in_pieces_of_a_size_that_it_allows(trained, batch):
    program = torch.export.export(trained.eval(), (torch.tensor(X[:4]),), dynamic_shapes=[{0: batch}])
    assert_same(open_model(program), trained)


def test_what_is_no_torch_network_is_told_what_the_measure_needs(tmp_path, trained):
    import joblib
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression().fit(X, [0, 1, 0, 1, 0])
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(fitted))
    (tmp_path / "m.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    joblib.dump(fitted, tmp_path / "m.joblib", compress=3)
    for model in (fitted, lambda: fitted, fitted.predict_proba, *tmp_path.iterdir()):
        with pytest.raises(InputError, match=r"gradients of class scores.*Convert.*--labels.*--embeddings"):
            open_model(model)
    with pytest.raises(InputError, match=r"takes x, but.*wrap it in a torch\.nn\.Module"):
        open_model(lambda x: trained(x))
    torch.save(trained, tmp_path / "m.pkl", pickle_protocol=4, _use_new_zipfile_serialization=False)
    assert_same(open_model(tmp_path / "m.pkl", allow_pickle=True), trained)


def test_a_whole_pickled_model_needs_the_flag(tmp_path, trained):
    torch.save(trained, tmp_path / "m.pt")
    for arguments in ([tmp_path / "m.pt"], [build, tmp_path / "m.pt"]):
        with pytest.raises(InputError, match="--allow-pickle"):
            open_model(*arguments)
        assert_same(open_model(*arguments, allow_pickle=True), trained)


def test_files_that_do_not_fit(tmp_path, trained):
    state, path = trained.state_dict(), tmp_path / "w.pt"
    for saved, message in [
        ({key: value for key, value in state.items() if key != "4.bias"}, r"lack 4\.bias"),
        (state | {"5.bias": torch.ones(1)}, r"add 5\.bias"),
        (state | {"4.bias": torch.ones(9)}, r"size mismatch for 4\.bias"),
        ({"teacher": state, "student": {key: value + 1 for key, value in state.items()}}, "teacher, student"),
    ]:
        torch.save(saved, path)
        with pytest.raises(InputError, match=message):
            open_model(build, path)
    with pytest.raises(InputError, match="--weights"):
        open_model(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"Could not load .*w\.pt"):
        open_model(build, path)
    with pytest.raises(InputError, match="does not exist"):
        open_model(build, tmp_path / "absent.pt")


def test_every_build_of_a_random_factory_is_the_same():
    def unseeded():
        module = build()
        module[0].bias.data += torch.from_numpy(np.random.default_rng().random(6))
        return module

    random = torch.get_rng_state()
    with pytest.raises(InputError, match=r"untrained.*--weights"):
        open_model(unseeded)
    with collecting_remarks():
        model = open_model(unseeded)
    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: model.build().tangents(X).weights.tobytes(), range(8)))
    assert len(found) == 1 and torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("form", ["module", "reweighted", "script", "export"])
def test_a_built_model_leaves_the_global_generators_to_other_threads(monkeypatch, trained, form):
    """A training on another thread would repeat its shuffles and its dropout if they were seeded or rewound."""
    arguments = {
        "module": lambda: [trained],
        "reweighted": lambda: [trained, trained.state_dict()],
        "script": lambda: [torch.jit.script(trained)],
        "export": lambda: [torch.export.export(trained.eval(), (torch.tensor(X),))],
    }[form]()
    setters = ["random.seed", "random.setstate", "numpy.random.seed", "numpy.random.set_state", "torch.set_rng_state"]
    called = []
    for name in setters:
        monkeypatch.setattr(name, lambda *_, name=name: called.append(name))
    before = torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:  # The main thread stands for the training.
        pool.submit(lambda: check_model(open_model(*arguments), X).model.build().tangents(X)).result()
    assert called == [] and torch.equal(before, torch.get_rng_state())


def test_factory_files(tmp_path, monkeypatch, trained):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "sibling_sizes.py").write_text("WIDTH = 6\n")
    (folder / "own_net.py").write_text(
        "from torch.nn import *\nfrom sibling_sizes import WIDTH\n"
        "def make():\n    return Sequential(Linear(4, WIDTH), BatchNorm1d(6), Tanh(), Dropout(), Linear(6, 3))\n"
        "def broken():\n    return 1 / 0\n"
    )
    torch.save(trained.state_dict(), folder / "w.pt")
    search_path = list(sys.path)
    for spec in ("own_net.py:make", "own_net:make"):
        monkeypatch.chdir(folder)
        assert_same(open_model(spec, "w.pt"), trained)
        recorded = reference(spec)
        monkeypatch.chdir("/")
        assert_same(open_model(recorded, folder / "w.pt"), trained)
    assert sys.path == search_path
    assert reference("torch.nn:Flatten") == "torch.nn:Flatten"
    assert type(open_model("torch.nn:Flatten").build().module) is nn.Flatten
    for spec, message in [
        (f"{folder}/own_net.py:build", "defines: make, broken"),
        (f"{folder}/own_net.py:broken", "ZeroDivisionError"),
        (f"{folder}/absent.py:build", "does not exist"),
        ("absent_package.nets:build", "does not exist"),
        ("builtins:dict", "returned a dict"),
    ]:
        with pytest.raises(InputError, match=message):
            open_model(spec)


def test_a_class_that_cannot_be_imported_reaches_another_process():
    class Local(nn.Linear):
        def forward(self, x):
            return super().forward(x).sin()

    forward, model = Local.forward, open_model(Local(4, 2))
    assert type(pickle.loads(pickle.dumps(model)).build().module) is Local and Local.forward is forward
    code = "import pickle, sys; m, x = pickle.load(sys.stdin.buffer); print(m.build().tangents(x).weights.tolist())"
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps((model, X)))
    assert output.decode().strip() == str(model.build().tangents(X).weights.tolist())
