"""What a user of a GPU node does. Each value is held against that of the CPU."""

import argparse
import copy
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.kernels import costs_of
from concap_scale.kernels.cpu import products
from concap_scale.runs.driver import Driver
from concap_scale.settings import settings_of
from concap_scale.stages.costs import Budget
from tests.kernels.test_screen import by_sgemm, gaussian, screened
from tests.strict import device
from tests.strict.node import GPU, memory

POINTS = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
TARGETS = torch.arange(40) % 3


def perceptron(seed=0, width=16):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))
    for layer in module[::2]:
        layer.bias.data *= 0.1  # or it would give every point one class
    return module


def size_of(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def assert_same(found, expected):
    assert found == pytest.approx(expected, abs=1e-6), (found, expected)


def assert_runs_on_the_gpu(model, on_cpu, data=POINTS, **options):
    """Without a fall back to the CPU, which would give the right value too."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = cs.capacity(model, data, device="cuda", **options)
    assert not [warning for warning in caught if "CPU" in str(warning.message)]
    assert_same(found.bits, cs.capacity(on_cpu, data, device="cpu", **options).bits)
    assert found.bits > 0.1


class Recurrent(nn.Module):
    """Makes its first state wherever `place` puts it."""

    def __init__(self, place):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head, self.place = nn.LSTM(2, 8, batch_first=True), nn.Linear(8, 3), place

    def forward(self, x):
        state = self.place(torch.zeros(1, len(x), 8))
        return 10 * self.head(self.lstm(3 * x.reshape(-1, 3, 2), (state, state))[0][:, -1])


class Text(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        self.words, self.look_up = nn.Embedding(20, 4), look_up
        self.start, self.rest = nn.Identity(), nn.Sequential(nn.Flatten(), nn.Tanh(), nn.Linear(20, 3))

    def forward(self, input_ids):
        return self.rest(self.start(self.look_up(self.words, input_ids)))


def masked(where):
    """A perceptron with one tensor in a hook's closure, one in a list and one in a plain attribute."""
    module, mask = perceptron().to(where), (torch.arange(16) % 3 > 0).to(where)
    module[0].register_forward_hook(lambda _, __, output: output * mask)
    module[2].shifts, module[2].gain = [torch.linspace(-0.2, 0.2, 16).to(where)], torch.full((16,), 2.0).to(where)
    module[2].register_forward_hook(lambda layer, _, output: layer.gain * output + layer.shifts[0])
    return module


def test_the_device_fails_as_a_gpu_does():
    here = torch.ones(3).to(GPU)
    assert (2 * here).cpu().tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        here + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        here.numpy()
    with memory(free=100), pytest.raises(torch.OutOfMemoryError):
        torch.ones(100).to(GPU)
    for fails in (lambda: here[torch.tensor([3])], lambda: here + 1):
        with pytest.raises(RuntimeError, match="device-side assert"):
            fails()


def test_a_model_its_data_and_its_options_may_be_on_the_gpu():
    options = {"targets": TARGETS.to(GPU), "eval_data": POINTS[:30].to(GPU), "outputs": torch.tensor([0, 2]).to(GPU)}
    assert_runs_on_the_gpu(perceptron().to(GPU), perceptron(), POINTS.to(GPU), **options)


def test_a_convolutional_network_by_the_implicit_route():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d((1, 2)), nn.Flatten(), nn.Linear(4, 3)
    module, images = nn.Sequential(*layers), 3 * POINTS.reshape(-1, 1, 2, 3)
    assert_runs_on_the_gpu(module, module, images, similarity="implicit", solver="lanczos", keep_concepts=False)


def test_a_concept_that_is_larger_than_the_gpu_is_labelled_there_in_groups():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(600, 8, bias=False), nn.ReLU(), nn.Linear(8, 600, bias=False))
    with memory(free=10**6):  # A concept takes 1.44 MB.
        assert_runs_on_the_gpu(module, module, torch.randn(6, 600), keep_concepts=False)


def test_forward_may_name_its_device():
    on_cpu = Recurrent(lambda state: state)
    for place in (
        lambda state: state.to(f"{GPU}:3"),
        lambda state: state.cuda(),
        lambda state: torch.zeros(state.shape, device=torch.device(GPU)),
    ):
        assert_runs_on_the_gpu(Recurrent(place).to(GPU), on_cpu)
    assert_same(*(cs.capacity(model, POINTS, device="cpu").bits for model in (Recurrent(place).to(GPU), on_cpu)))


def test_tensors_in_hooks_lists_and_attributes_follow_the_model():
    for model in (masked(GPU), masked("cpu"), lambda: masked(GPU), lambda: masked("cpu")):
        assert_runs_on_the_gpu(model, masked("cpu"))


def test_layers_on_the_gpu_may_be_read_through_global_names():
    names = {"BODY": perceptron().to(GPU), "SHIFT": torch.zeros(6).to(GPU)}
    module = nn.Sequential(names["BODY"])
    module.forward = eval("lambda x: BODY(x - SHIFT)", names)
    assert_runs_on_the_gpu(module, perceptron())


def test_under_a_default_device():
    expected = cs.capacity(Recurrent(lambda state: state), POINTS, device="cpu").bits
    torch.set_default_device(GPU)
    try:
        module = Recurrent(lambda state: state)
        for model, where in [(module, "cuda"), (lambda: Recurrent(lambda state: state), "cuda"), (module, "cpu")]:
            data = torch.utils.data.TensorDataset(POINTS.to(GPU), TARGETS.to(GPU))
            assert_same(cs.capacity(model, data, device=where).bits, expected)
        assert torch.empty(0).device.type == GPU
    finally:
        torch.set_default_device(None)


def test_a_model_that_needs_the_cpu_runs_there_unless_the_gpu_was_named():
    module = Recurrent(lambda state: state.cpu())
    with pytest.warns(cs.ConcapWarning, match="runs on the CPU"):
        found, in_place = (cs.capacity(module, POINTS, keep_concepts=keep) for keep in (True, False))
    assert_same([found.bits, in_place.bits], [cs.capacity(module, POINTS, device="cpu").bits] * 2)
    assert any("runs on the CPU" in note for note in found.notes)
    with pytest.raises(cs.InputError, match="Use --device cpu"):
        cs.capacity(module, POINTS, "run", device="cuda")


@pytest.mark.parametrize("by_index", [False, True])
def test_a_bad_token_is_blamed_on_its_own_row(by_index):
    ids = torch.randint(20, (200, 5))
    ids[37, 2] = 99
    module = Text(lambda words, ids: words.weight[ids] if by_index else words(ids))
    with pytest.raises(cs.InputError, match=r"row 37 of the data.*vocabulary"):
        cs.capacity(module, {"input_ids": ids}, "run", layer="start")
    assert device.state.dead == by_index  # An embedding's ids are checked first, so the caller can go on training.


def test_the_callers_model_is_never_copied_on_the_gpu():
    module = perceptron(width=100).to(GPU, torch.bfloat16)
    module[2] = torch.jit.script(module[2])
    module.cache = argparse.Namespace(activation=torch.ones(1000).to(GPU))
    with memory() as taken:
        found = cs.capacity(module, POINTS, device="cpu")
    assert taken() == 0
    assert_same(found.bits, cs.capacity(perceptron(width=100).bfloat16(), POINTS, device="cpu").bits)


def test_the_gpu_holds_one_copy_of_the_model():
    module = perceptron(width=1000)
    with memory(free=2 * size_of(module)) as taken:
        assert_runs_on_the_gpu(module, module, POINTS.repeat(5, 1))
    assert size_of(module) < taken() < 1.5 * size_of(module), taken()


def test_a_model_that_the_gpu_cannot_hold_is_refused_with_both_figures():
    module = perceptron(width=1000)
    with pytest.raises(cs.InputError, match=r"needs 4\.\d+ MB .* 3(\.0+)? MB"):
        cs.capacity(module, POINTS, "run", device_memory="3MB")
    assert not Path("run").exists()
    callers = torch.ones(2_000_000).to(GPU)
    with memory(free=3_000_000), pytest.raises(cs.InputError, match=r"needs 4\.\d+ MB .* [\d.]+ MB is free"):
        cs.capacity(module, POINTS, "run")
    del callers


def test_resume():
    def interrupt(event):
        if event.stage == "concepts" and event.done == 0:
            raise KeyboardInterrupt

    module = perceptron().to(GPU)
    with pytest.raises(KeyboardInterrupt):
        cs.capacity(module, POINTS, "run", layer="1", progress=interrupt)
    assert_same(cs.resume("run", model=module).bits, cs.capacity(module, POINTS, layer="1", device="cpu").bits)


def test_layers():
    found = cs.analysis.layers(perceptron().to(GPU), POINTS.to(GPU), "[01]", device="cuda")
    assert_same(list(found.bits), [cs.capacity(perceptron(), POINTS, layer=name, device="cpu").bits for name in "01"])


def test_tracking():
    modules = [perceptron(seed) for seed in (0, 1)]
    tracker = cs.Tracker(POINTS.to(GPU), targets=TARGETS.to(GPU))
    for step, module in enumerate(modules):
        tracker.measure(copy.deepcopy(module).to(GPU))
        torch.save(module.state_dict(), f"step{step}.pt")
    expected = [cs.capacity(module, POINTS, device="cpu").bits for module in modules]
    for history in (tracker.history, cs.analysis.track(perceptron().to(GPU), ["step0.pt", "step1.pt"], POINTS)):
        assert_same([entry.result.bits for entry in history.measurements], expected)


def test_comparisons_and_examples():
    runs = [cs.capacity(perceptron(seed).to(GPU), POINTS, f"run{seed}", targets=TARGETS) for seed in (0, 1)]
    with memory() as taken:
        for analyse in (
            lambda **where: cs.divergence(*runs, **where).bits,
            lambda **where: cs.analysis.compare(runs, **where).divergence,
            lambda **where: cs.analysis.sweep(runs, [20], repeats=2, **where).bits,
            lambda **where: cs.analysis.examples(runs[0], **where).share,
        ):
            assert_same(analyse(), analyse(device="cpu"))
    assert taken() > 0
    patterns = [cs.analysis.activation_patterns(runs[0], model=perceptron().to(where)) for where in (GPU, "cpu")]
    assert patterns[0] == patterns[1]


def test_test_data():
    held_out = POINTS.flip(1)
    expected = (perceptron()(held_out).argmax(dim=1) == TARGETS).float().mean().item()
    on_gpu = {"targets": TARGETS.to(GPU), "test_data": held_out.to(GPU), "test_targets": TARGETS.to(GPU)}
    assert_same(cs.capacity(perceptron().to(GPU), POINTS, **on_gpu).test_accuracy, expected)


def test_the_screen_takes_the_int8_product_of_the_gpu():
    problem = gaussian(0, 20, 10, 101, 150)
    assert (screened(*problem, product=products.TorchProduct(GPU)) == by_sgemm(*problem)).all()


def test_a_plan_measures_the_rates_of_the_gpu():
    small_trials = mock.patch.object(Budget, "costs", replace(costs_of("cuda", "torch"), trial_rows=32))
    with small_trials, Driver(*settings_of({"model": perceptron(), "data": POINTS, "device": "cuda"})) as driver:
        assert driver.forecast(Path("run").absolute()).calibrated
