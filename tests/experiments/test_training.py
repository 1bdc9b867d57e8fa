from dataclasses import replace

import pytest
import safetensors.torch
import torch

from concap_scale.errors import ConcapError, Stopped
from concap_scale.experiments import training
from concap_scale.experiments.datasets import Library
from concap_scale.experiments.networks import build, choose_units
from concap_scale.experiments.settings import Architecture, Data, Measure, Training, Trial

IMAGES = Data(train=41, validation=20, test=20, side=8, amplitude=1)
XOR = Data("xor", train=40, validation=40, test=40)
MLP, CONV = Architecture("mlp", units=32), Architecture("2conv", scale=0.125)


def trained(folder, data, settings, network, points, progress=training.ignore):
    trial = Trial(points, network, settings, Measure())
    return training.train(trial, Library(data).splits(points, 0), folder, "cpu", progress)


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        (CONV, Training(batch=8, epochs=6, decay=0.5, decay_every=2, snapshots=(0, 2, 6))),
        (CONV, Training("sgd", 0.05, batch=8, epochs=6, keep="best-validation")),
        (CONV, Training(batch=8, epochs=3, keep="zero-error", attempts=2)),
        (Architecture("resnet101", scale=1 / 64), Training(batch=40, epochs=6)),  # BatchNorm; a last batch of one
    ],
)
def test_an_interrupted_training_ends_with_the_same_weights(tmp_path, data, monkeypatch, network, settings):
    straight = trained(tmp_path / "straight", data, settings, network, IMAGES)
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    epochs = []

    def stop_once(event):
        epochs.append(event.done)
        if len(epochs) == 4:
            raise Stopped

    with pytest.raises(Stopped):
        trained(tmp_path / "resumed", data, settings, network, IMAGES, stop_once)
    for _ in range(2):
        assert trained(tmp_path / "resumed", data, settings, network, IMAGES, stop_once) == straight
    assert len(epochs) == 6
    for snapshot in straight:
        assert (
            snapshot.weights(tmp_path / "resumed").read_bytes() == snapshot.weights(tmp_path / "straight").read_bytes()
        )
    assert not (tmp_path / "resumed" / training.CHECKPOINT).exists()


def test_kept_weights_are_those_that_the_rule_picks_from_every_epoch(tmp_path):
    base, splits = Training(learning_rate=0.01, batch=4, epochs=40), Library().splits(XOR, 0)
    every = trained(tmp_path, None, replace(base, snapshots=tuple(range(1, 41))), MLP, XOR)
    network = build(MLP, (2,), 1)

    def judge(snapshot, part):
        network.load_state_dict(safetensors.torch.load_file(snapshot.weights(tmp_path)))
        margin = network(torch.tensor(part.points)).detach()[:, 0] * torch.tensor(2 * part.classes - 1)
        return (margin <= 0).sum().item() / len(part), torch.nn.functional.softplus(-margin).mean().item()

    assert [s.test_error for s in every] == [judge(s, splits.test)[0] for s in every]
    losses = {s: judge(s, splits.train)[1] for s in every if judge(s, splits.train)[0] == 0}
    goal = 1.001 * sorted(losses.values())[1]
    expected = {
        replace(base, keep="best-validation"): min(every, key=lambda s: judge(s, splits.validation)[0]),
        replace(base, keep="zero-error"): next(iter(losses)),
        replace(base, keep="zero-error", loss_under=goal): next(s for s in losses if losses[s] < goal),
        replace(base, keep="zero-error", loss_under=1e-30): min(losses, key=losses.get),
    }
    for number, (settings, snapshot) in enumerate(expected.items()):
        (kept,) = trained(tmp_path / str(number), None, settings, MLP, XOR)
        assert kept == replace(snapshot, name="kept")
        assert kept.weights(tmp_path / str(number)).read_bytes() == snapshot.weights(tmp_path).read_bytes()


def test_divergence_and_damage_are_explained(tmp_path):
    with pytest.raises(ConcapError, match=r"diverged.*Lower training\.learning_rate"):
        trained(tmp_path, None, Training("sgd", 1e30, epochs=5), MLP, XOR)
    (tmp_path / training.CHECKPOINT).write_bytes(b"torn")
    with pytest.raises(ConcapError, match="is damaged"):
        trained(tmp_path, None, Training(), MLP, XOR)


def test_the_learning_rate_falls_in_steps():
    settings = Training(learning_rate=8, decay=0.5, decay_every=20)
    assert [training.learning_rate(settings, done) for done in (0, 19, 20, 40)] == [8, 8, 4, 2]


@pytest.mark.parametrize("depth", [1, 2, 7])
def test_units_come_nearest_to_the_parameter_count(depth):
    def count(units):
        return sum(w.numel() for w in build(Architecture("mlp", depth=depth, units=units), (30,), 10).parameters())

    units = choose_units(5000, depth, 30, 10)
    assert min((units - 1, units, units + 1), key=lambda u: abs(count(u) - 5000)) == units


def test_sigmoid_replaces_only_the_fully_connected_activations():
    network = build(Architecture("vgg16", scale=1 / 64, activation="sigmoid"), (1, 14, 14), 10)
    kinds = [type(layer) for layer in network]
    assert (kinds.count(torch.nn.ReLU), kinds.count(torch.nn.Sigmoid), kinds[-1]) == (13, 2, torch.nn.Linear)
