import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.errors import InputError
from concap_scale.models import check_model, open_model, recipes
from concap_scale.stages import open_store
from concap_scale.stages import stage1_tangents as tangents
from concap_scale.stages.jobs import Allowance
from tests.models.support import NO_DOUBTS, X, assert_measures, perceptron

pytestmark = NO_DOUBTS


class Indirect(nn.Module):
    """Reaches its layers through whatever function `route` makes of it."""

    def __init__(self, route):
        super().__init__()
        self.body = perceptron(1)
        self.head = route(self)

    def forward(self, x):
        return self.head(x)


def through_a_hook(self):
    self.start = nn.Identity()
    self.start.register_forward_hook(lambda _, __, x: self.body(x))
    return self.start


def through_a_chain_of_closures(self):
    steps = [lambda x, layer=layer: layer(x) for layer in self.body]

    def run(x, done=0):
        return x if done == len(steps) else run(steps[done](x), done + 1)

    return run


def through_an_object(self):
    holder = SimpleNamespace(body=self.body)
    return lambda x: holder.body(x)


def state_of(seed):
    return {f"body.{key}": value for key, value in perceptron(seed).state_dict().items()}


def assert_unchanged(module, before):
    assert module.training and all(torch.equal(value, before[key]) for key, value in module.state_dict().items())


@pytest.mark.parametrize(
    "route",
    [
        lambda self: lambda x: self.body(x),
        lambda self: lambda x, *, run=self.body.forward: run(x),
        lambda self: partial(lambda scale, x: scale * self.body(x), 1),
        lambda self: torch.enable_grad()(self.body.__call__),
        through_a_hook,
        through_a_chain_of_closures,
    ],
)
def test_weights_reach_a_model_that_runs_through_closures(route):
    module = Indirect(route)
    before = copy.deepcopy(module.state_dict())
    for given in (module, lambda: module):
        model = open_model(given, state_of(2))
        assert_measures(model, perceptron(2))
        assert_measures(pickle.loads(pickle.dumps(model)), perceptron(2))
    assert_unchanged(module, before)


def test_a_copy_that_still_uses_the_original_is_refused_before_it_changes_it():
    module = Indirect(through_an_object)
    before = copy.deepcopy(module.state_dict())
    for given in (module, lambda: module):
        with pytest.raises(InputError, match=r"still uses the original's body\.0\.weight"):
            check_model(open_model(given, state_of(2)), X)
    assert_unchanged(module, before)


def with_globals(forward):
    """A module whose `forward` may reach its own layers and its buffer by global names, as in a notebook."""
    names = {"BODY": perceptron(1).eval(), "MEAN": torch.ones(6), "CALLS": torch.zeros(1)}
    module = nn.Module()
    module.body = names["BODY"]
    module.register_buffer("mean", names["MEAN"])
    module.register_buffer("calls", names["CALLS"])
    module.__class__ = type("Notebook", (nn.Module,), {"forward": eval(f"lambda self, x: {forward}", names)})
    return module


@pytest.mark.parametrize(
    "forward", ["self.body(x - MEAN)", "BODY(x - self.mean)", "CALLS.add_(1) * 0 + BODY(x - MEAN)"]
)
def test_a_model_that_reads_globals_is_measured_and_left_as_it_was(forward):
    module = with_globals(forward)
    before = copy.deepcopy(module.state_dict())
    for model in (open_model(module), open_model(lambda: module), open_model(module, before)):
        assert_measures(model, with_globals("self.body(x - self.mean)"))
    assert_unchanged(module, before)


def test_a_global_is_refused_only_where_it_hides_the_given_weights():
    expected = with_globals("self.body(x - self.mean)")
    expected.body = perceptron(2)
    assert_measures(open_model(with_globals("self.body(x - MEAN)"), expected.state_dict()), expected)
    with pytest.raises(InputError, match="would ignore the given weights"):
        check_model(open_model(with_globals("BODY(x - MEAN)"), expected.state_dict()), X)


@pytest.mark.parametrize("large", [False, True])
def test_only_a_large_models_networks_share_their_weights(monkeypatch, tmp_path, large):
    monkeypatch.setattr(recipes, "LARGE_MODEL_BYTES", 0 if large else 10**8)
    module = perceptron()
    for given in (open_model(module), open_model(perceptron, module.state_dict())):
        sent = given.sent_through(tmp_path / "model")
        pickled = pickle.dumps(sent)
        del sent  # as in another process
        first, second = (given.build().module for _ in range(2))
        assert (first[0].weight.data_ptr() == second[0].weight.data_ptr()) == large
        assert first[0].weight.data_ptr() != module[0].weight.data_ptr()
        assert first[1].running_mean.data_ptr() != second[1].running_mean.data_ptr()
        assert_measures(given, module)
        assert_measures(pickle.loads(pickled), module)
        assert module[0].weight.detach().numpy().tobytes() not in pickled


def test_a_batch_norm_outside_the_model_keeps_its_statistics():
    outside = SimpleNamespace(norm=nn.BatchNorm1d(6))
    module = Indirect(lambda self: lambda x: self.body(outside.norm(x)))
    with pytest.raises(InputError, match="BatchNorm in training mode"):
        check_model(open_model(module), X)
    assert not outside.norm.running_mean.any()


def test_weights_do_not_reach_an_array_that_the_factory_wraps():
    values = X[:3].copy()

    def wrapping():
        layer = nn.Linear(6, 3, bias=False)
        layer.weight = nn.Parameter(torch.from_numpy(values))
        return layer

    saved = nn.Linear(6, 3, bias=False)
    assert_measures(open_model(wrapping, saved.state_dict()), saved)
    assert (values == X[:3]).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::concap_scale.errors.ConcapWarning")
def test_the_threads_of_a_job_share_a_large_scripts_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(tangents, "LARGE_MODEL_BYTES", 0)
    script = torch.jit.script(perceptron())
    job = tangents.ModelJob(open_store(cs.capacity(script, X, tmp_path / "run").path), open_model(script), Allowance())
    with job.running(), ThreadPoolExecutor(1) as thread:
        networks = job.network(), thread.submit(job.network).result()
    first, second = (next(network.module.parameters()) for network in networks)
    assert first is not second and first.data_ptr() == second.data_ptr()
