import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from concap_scale.errors import ConcapWarning, InputError
from concap_scale.models import check_model, open_model, single_threaded

pytestmark = pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")

X = np.random.default_rng(0).standard_normal((5, 6), np.float32)


class Wrapped(nn.Module):
    """`forward(inner, x)` around a small network."""

    def __init__(self, forward, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.inner = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))
        self.function = forward

    def forward(self, x):
        return self.function(self.inner, x)


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.ELU(inplace=True), nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4)),
        *(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3)),
    )


def naive_jacobians(module, x):
    module = copy.deepcopy(module).double().eval()
    rows = torch.as_tensor(x).double()
    found = [torch.autograd.functional.jacobian(lambda z: module(z[None].clone())[0], row) for row in rows]
    return torch.stack(found).flatten(2).numpy()


def tangents(module, x=X, **options):
    return open_model(module, **options).build().tangents(x)


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_tangents_equal_the_definition_and_leave_the_caller_alone(mode):
    module, x = convolutional(), X.copy()
    state, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with mode():
        model = open_model(module)
        info, network = check_model(model, x), model.build()
        found, (logits, features) = network.tangents(x), network.forward(x)
    assert module.training and all(p.requires_grad and p.grad is None for p in module.parameters())
    assert all(torch.equal(state[key], value) for key, value in module.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    np.testing.assert_allclose(found.weights, naive_jacobians(module, X), atol=1e-6)
    for outputs in (found.logits, logits, info.probe_logits):
        np.testing.assert_allclose(outputs, module.eval()(torch.tensor(X)).detach(), atol=1e-6)
    for inputs in (x, found.features, features):
        np.testing.assert_array_equal(inputs, X, strict=True)
    assert (info.n_outputs, info.n_features) == (3, 6) and found.weights.dtype == np.float32


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        module = convolutional()
    np.testing.assert_array_equal(tangents(module).weights, tangents(convolutional()).weights)


def test_tangents_at_a_layer():
    module = convolutional().eval()
    features = module[:4](torch.tensor(X)).detach()
    found = tangents(module, layer="3")
    np.testing.assert_allclose(found.features, features.flatten(1), atol=1e-6)
    np.testing.assert_allclose(found.weights, naive_jacobians(module[4:], features), atol=1e-6)
    assert check_model(open_model(module, layer="3"), X).n_features == 48
    with pytest.raises(InputError, match=r"inner, inner\.0, inner\.1"):
        open_model(Wrapped(None), layer="fc").build()
    with pytest.raises(InputError, match="runs 2 times"):
        tangents(Wrapped(lambda f, x: f(x) + f(x)), layer="inner.1")


@pytest.mark.parametrize("rows", [X, X[:1]])
@pytest.mark.parametrize(
    ("pack", "outputs"),
    [
        (lambda y: (y, None), 3),
        (lambda y: {"hidden": 2 * y, "logits": y}, 3),
        (lambda y: {"scores": y}, 3),
        (lambda y: SimpleNamespace(logits=y), 3),
        (lambda y: y[:, :, None, None].double(), 3),
        (torch.squeeze, 3),
        (torch.squeeze, 1),
    ],
)
def test_output_forms(pack, outputs, rows):
    module = Wrapped(lambda f, x: pack(f(x)), outputs)
    assert check_model(open_model(module), rows).n_outputs == outputs
    np.testing.assert_allclose(tangents(module, rows).weights, naive_jacobians(module.inner, rows), atol=1e-6)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda f, x: f(x[:, :5]), "--input-shape"),
        (lambda f, x: f(x) / 0, "output is NaN or infinite at point 0"),
        (lambda f, x: f((x - float(X[4, 0])).abs().sqrt()), "gradient is NaN or infinite at point 4"),
        (lambda f, x: f(x.detach()), "cut off"),
        (lambda f, x: f(torch.from_numpy(x.numpy())), "cut off"),
        (lambda f, x: f(x - 1e-3 * x.mean(0)), "interact"),
        (lambda f, x: f(x - x.mean(0).detach()), "interact"),
        (lambda f, x: f(nn.functional.batch_norm(x, None, None, training=True)), "interact"),
        (lambda f, x: f(nn.functional.dropout(x)), "each time"),
        (lambda f, x: f(x).softmax(1), "probabilities"),
        (lambda f, x: f(x).log_softmax(1).exp(), "probabilities"),
        (lambda f, x: f(x).argmax(1), "not classes"),
        (lambda f, x: f(x).sum(), r"shape \(\)"),
        (lambda f, x: x.reshape(-1, 2, 3), r"shape \(3, 2, 3\)"),
        (lambda f, x: {"a": x, "b": x}, "--output-key"),
    ],
)
def test_refusals(forward, message):
    with pytest.raises(InputError, match=message):
        check_model(open_model(Wrapped(forward)), X)


def test_kinks_rounding_and_chance_are_not_refused():
    cancelling = Wrapped(lambda f, x: f(x + 1e3 - 1e3))
    for module, rows in [(convolutional(), 0 * X), (cancelling, X), (nn.Flatten(), np.eye(3, dtype=np.float32))]:
        assert len(check_model(open_model(module), rows).probe_logits) == len(rows)
    with pytest.warns(ConcapWarning, match="gradient is zero"):
        check_model(open_model(Wrapped(lambda f, x: f(x.round()))), X)


def test_log_probabilities_give_the_labels_of_logits():
    points = 3 * np.random.default_rng(1).standard_normal((40, 6), np.float32)

    def labels(forward):
        check_model(open_model(Wrapped(forward)), points[:4])
        t = tangents(Wrapped(forward), points)
        return (t.logits[:, None] + np.einsum("iud,ind->inu", t.weights, points - points[:, None])).argmax(2)

    expected = labels(lambda f, x: f(x))
    assert len(np.unique(expected)) == 3
    np.testing.assert_array_equal(labels(lambda f, x: f(x).log_softmax(1)), expected)


def test_tokens_are_refused_and_the_way_forward_works():
    module = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 2))
    tokens = np.array([[1, 2, 8], [0, 0, 3]], np.float32)
    with pytest.raises(InputError, match=r"integer tokens.*--layer 0"):
        check_model(open_model(module), tokens, source_dtype=np.dtype(np.int64))
    assert check_model(open_model(module, layer="0"), tokens).n_features == 6
    np.testing.assert_array_equal(tangents(module, tokens, layer="0").weights[1], module[2].weight.detach())


def test_the_memory_estimate_covers_what_torch_allocates():
    blocks = [layer for _ in range(4) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.GELU())]
    model = open_model(nn.Sequential(nn.Conv2d(1, 16, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    x = np.ones((8, 1, 24, 24), np.float32)
    info, network = check_model(model, x[:2]), model.build()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = network.tangents(x)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max() - result.weights.nbytes
    assert peak <= len(x) * info.activation_bytes <= 3 * peak
    assert info.parameter_bytes == 4 * (32 + 4 * (16 * 16 * 9 + 16))


def test_single_threaded_reaches_old_threads_and_is_undone():
    def settings():
        return torch.get_num_threads(), torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32

    seen, original = [], torch.get_num_threads()
    network = open_model(Wrapped(lambda f, x: seen.append(torch.get_num_threads()) or f(x))).build()
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(1) as pool:
            before = settings()
            pool.submit(network.tangents, X).result()
            with single_threaded(), single_threaded():
                assert torch.backends.cudnn.conv.fp32_precision == "ieee"
                pool.submit(network.tangents, X).result()
                network.tangents(X)
        assert seen == [2, 1, 1] and settings() == before
    finally:
        torch.set_num_threads(original)


def test_our_hook_does_not_replace_that_of_a_model_from_another_process(monkeypatch):
    module = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    handle = module[0].register_forward_hook(lambda _, __, output: output + 1)
    x = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    model = open_model(module, layer="0")
    monkeypatch.setattr(type(handle), "next_id", handle.id)  # A new process counts its hooks from the start.
    np.testing.assert_allclose(model.build().forward(x)[0], module(torch.tensor(x)).detach(), rtol=1e-5, atol=1e-6)
