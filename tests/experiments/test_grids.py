from dataclasses import replace
from pathlib import Path

import pytest

from concap_scale.errors import InputError
from concap_scale.experiments.runner import check
from concap_scale.experiments.settings import list_presets, load

PIPELINES = Path(__file__).parents[2] / "pipelines"
NAMES = ["architectures", "confusion", "depth", "epochs", "labels", "map", "sigmoid", "toy"]


def loaded(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return load(tmp_path / "mine.toml")


def test_series_override_panels_and_panels_the_file(tmp_path):
    experiment = loaded(
        tmp_path,
        """
        against = "network.scale"
        values = [1, 0.5]
        seeds = [3, 4]
        training = { batch = 1, epochs = 7 }
        series = { a = {}, b.training.batch = 3 }
        panel.left.training.batch = 2
        panel.right = { seeds = [9], series.c = {} }
        """,
    )
    found = [(t.panel, t.series, t.training.batch, t.network.scale, t.seed) for t in experiment.trials]
    assert found == [
        (panel, series, batch, scale, seed)
        for panel, series, batch, seeds in (("left", "a", 2, (3, 4)), ("left", "b", 3, (3, 4)), ("right", "c", 1, (9,)))
        for scale in (0.5, 1.0)
        for seed in seeds
    ]
    assert {trial.training.epochs for trial in experiment.trials} == {7}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = [1]", "unknown key seed. Did you mean seeds?"),
        ("training.learning_rat = 1", "unknown key training.learning_rat. Did you mean learning_rate?"),
        ("panel.A.series.b.network.sclae = 1", "unknown key panel.A.series.b.network.sclae. Did you mean scale?"),
        ('network.kind = "vgg"', "network.kind is 'vgg'. Did you mean vgg16?"),
        ('against = "network.dept"', "Did you mean network.depth?"),
        ('against = "network.depth"', "go together"),
        ('against = "network.depth"\nvalues = [1.5]', "an item of values is 1.5. Expected a whole number"),
        ('against = "network.depth"\nvalues = [0]', "network.depth is 0. Give 1 or more"),
        ("training.epochs = true", "training.epochs is True. Expected a whole number"),
        ("training.learning_rate = nan", "training.learning_rate is nan"),
        ("data.random_labels = 1", "Expected true or false"),
        ("data = 3", "Expected a table"),
        ("seeds = []", "seeds is empty"),
        ("seeds = 3", "Expected a list"),
        ("series.big.measure.points = 5000", "in big, measure.points is 5,000, over data.train"),
        ("measure.sizes = [2000]", "from 2 to 1,000"),
        ("data = { confusion = 10, total = 1005 }", "under the 1,010"),
        ('training.keep = "best-validation"', "Set data.validation"),
        ('data.name = "xor"', "2conv takes images"),
        ('against = "epoch"', "List them in training.snapshots"),
        ('against = "epoch"\ntraining.snapshots = [201]', "no epoch past the last"),
        ('against = "map"', "has one network"),
        ('against = "map"\nseries = { a = {}, b.data.side = 8 }', "on different points"),
        ("data.label_noise = 10", "data.label_noise is 10. Give 1 or less"),
        ("grid.network.units = [8]", 'needs against = "gap"'),
        ('against = "gap"\ngrid.network.unit = [8]', "unknown key grid.network.unit. Did you mean network.units?"),
        ('against = "gap"\ngrid.network.units = []', "grid.network.units is empty"),
        ('against = "gap"\npanel.A = {}', "series in place of panels"),
        ("title = ", "is not TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError) as refusal:
        loaded(tmp_path, text)
    assert message in str(refusal.value)
    assert "mine.toml" in str(refusal.value)


def test_a_value_too_small_may_be_overridden(tmp_path):
    text = 'network.depth = 0\nagainst = "network.depth"\nvalues = [2]'
    assert [trial.network.depth for trial in loaded(tmp_path, text).trials] == [2]


def test_presets():
    assert list_presets() == sorted([*NAMES, "grid", "zoo"])
    assert len({(t.data, t.network, t.training) for t in load("zoo").trials}) == 54
    assert len({(t.network, t.training, t.seed) for t in load("grid").trials if not t.data.label_noise}) == 64
    assert all({trial.seed for trial in load(name).trials} == {0, 1, 2} for name in NAMES)
    with pytest.raises(InputError, match="Did you mean labels"):
        load("label")


@pytest.mark.parametrize("locate", [str, lambda name: PIPELINES / f"{name}.toml"], ids=["presets", "paper"])
def test_the_map_trains_nothing_of_its_own(locate):
    def trained(name):
        return {(t.data, t.network, t.training, t.seed) for t in load(locate(name)).trials}

    assert trained("map") <= set().union(*(trained(name) for name in NAMES if name != "map"))


def test_every_paper_scale_file_takes_a_training_step(data):
    """Pooled, so that a network which several files share is built once."""
    files = [load(PIPELINES / f"{name}.toml") for name in NAMES]
    few = [replace(t.data, train=20, validation=5, test=5, confusion=0, total=0) for f in files for t in f.trials]
    trials = [t for f in files for t in f.trials]
    shrunk = [replace(t, data=d, measure=type(t.measure)()) for t, d in zip(trials, few, strict=True)]
    steps = list(check(replace(files[0], trials=tuple(shrunk)), data, device="cpu"))
    assert {(s.trial.data.name, s.trial.network) for s in steps} == {(t.data.name, t.network) for t in trials}
    millions = {
        s.trial.network.kind: round(s.parameters / 1e6, 1)
        for s in steps
        if s.trial.data.name == "cifar10" and s.trial.network.kind != "mlp"
    }
    assert millions == {"2conv": 2.4, "vgg16": 33.6, "resnet101": 42.5}
    budgeted = [s.parameters for s in steps if s.trial.network.parameters]
    assert budgeted == pytest.approx([4.6e6] * 10, rel=2e-3)
