"""What a GPU needs of a model, as far as the CPU can show it."""

import numpy as np
import pytest
import torch
from torch import nn

from concap_scale.errors import ConcapError
from concap_scale.models import open_model, single_threaded
from concap_scale.models.copies import is_recurrent, move_scripts
from tests.models.support import X, perceptron

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore::torch.jit.TracerWarning", "ignore:.*_flat_weights"
)


def fitting(most, sizes):
    """A network that runs out of memory on more than `most` rows."""

    def allocate(_, inputs):
        sizes.append(len(inputs[0]))
        if len(inputs[0]) > most:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    module = perceptron()
    module[3].register_forward_pre_hook(allocate)
    return module


@pytest.mark.parametrize("layer", [None, "2"])
@pytest.mark.parametrize("method", ["tangents", "forward"])
def test_out_of_memory_halves_the_batch_for_good(method, layer):
    rows, sizes = np.tile(X, (2, 1)), []
    expected = getattr(open_model(perceptron(), layer=layer).build(), method)(rows)
    run = getattr(open_model(fitting(3, sizes), layer=layer).build(), method)
    for found, wanted in zip(run(rows), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    run(rows[:3])
    assert sizes == [10, 5, 2, 2, 2, 2, 2, 2, 1]
    with pytest.raises(ConcapError, match="single point"):
        getattr(open_model(fitting(0, []), layer=layer).build(), method)(rows)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.rnn = nn.Conv1d(1, 2, 3), nn.GRU(4, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(self.convolution(x[:, None]))[0][:, -1]


def test_scripted_traced_and_exported_rnns_are_recognised():
    module, example = Recurrent().eval(), (torch.tensor(X),)
    expected = open_model(module).build().tangents(X).weights
    traced = torch.jit.trace(module, example)
    for given in (torch.jit.script(module), traced, nn.Sequential(traced), torch.export.export(module, example)):
        network = open_model(given).build()
        assert is_recurrent(network.module)
        np.testing.assert_allclose(network.tangents(X).weights, expected, atol=1e-6)
    assert not is_recurrent(open_model(torch.jit.script(perceptron())).build().module)


def convolution_flags(script):
    """The benchmark, deterministic, cudnn_enabled and allow_tf32 of a traced convolution."""
    graph = script.inlined_graph
    return [given.toIValue() for given in graph.findNode("aten::_convolution").inputs()][9:]


def test_a_trace_forgets_its_device_and_its_tf32():
    traced = torch.jit.trace(Recurrent().eval(), torch.tensor(X))
    moved, nested = move_scripts(traced, "meta"), open_model(nn.Sequential(traced)).build().module[0]
    assert convolution_flags(moved) == convolution_flags(nested) == [False, True, True, False]
    assert convolution_flags(traced) == [False, False, True, True]
    for script, device in [(moved, "meta"), (traced, "cpu")]:
        graph = script.inlined_graph
        assert torch.device(device) in [given.toIValue() for given in graph.findNode("aten::zeros").inputs()]


def test_flags_hold_whatever_a_factory_sets(monkeypatch):
    cudnn, seen, meanwhile = torch.backends.cudnn, [], []
    monkeypatch.setattr(cudnn, "benchmark", False)

    def hurry():
        cudnn.benchmark, cudnn.conv.fp32_precision = True, "tf32"  # The second is torch's default.

    def look(*_):
        while meanwhile:
            meanwhile.pop()()
        seen.append((cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision))

    def build():
        hurry()
        module = perceptron()
        module.register_forward_hook(look)
        return module

    model = open_model(build)
    with single_threaded():
        network = model.build()
        network.tangents(X)
        meanwhile.append(hurry)  # Another thread's factory does this in the middle of a batch, which is then redone.
        network.tangents(X)
    assert seen == [(False, True, "ieee"), (True, True, "tf32"), (False, True, "ieee")]
    assert (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision) == (True, False, "tf32")


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_a_model_may_read_the_older_tf32_flags(precision):
    def flags():
        backends = torch.backends
        return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

    module, seen = perceptron(), []
    module.register_forward_hook(lambda *_: seen.append(flags()))
    torch.set_float32_matmul_precision(precision)
    try:
        open_model(module).build().tangents(X)
        assert seen == [(False, False, "highest")] and flags() == (True, True, precision)
    finally:
        torch.set_float32_matmul_precision("highest")
