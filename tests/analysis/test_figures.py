"""Figures inside a user's own, and figures of thirty runs with long names."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy.spatial.distance import pdist, squareform

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis import plots
from concap_scale.analysis.given_runs import open_runs
from concap_scale.analysis.history import Measurement
from concap_scale.analysis.reporting import finding, sections
from concap_scale.analysis.reporting.page import make_subjects
from concap_scale.figures import DPI, shorten_names

GRID = list(itertools.product((0.01, 0.02, 0.04, 0.06, 0.08), (4, 8), (1, 2, 3)))
NAMES = tuple(f"resnet-width256-depth{depth}-lr{lr}-dropout0.15-init3-seed{seed}.pt" for lr, depth, seed in GRID)
LABELS = {f"resnet…depth{depth}-lr{lr}…seed{seed}.pt" for lr, depth, seed in GRID}
GROUPS = tuple(f"resnet-width256-lr{lr}-dropout0.15-init3" for lr, _, _ in GRID)
GROUP_LABELS = {f"resnet…lr{lr}…" for lr, _, _ in GRID}


class Recorder(FigureCanvasAgg):
    """Draws a figure, and keeps the box of each text that reaches the image."""

    def read_texts(self):
        self.figure.set_dpi(DPI)
        renderer, drawn = self.get_renderer(), {}
        draw_text = renderer.draw_text

        def record(*arguments, mtext=None, **options):
            draw_text(*arguments, mtext=mtext, **options)
            if mtext is not None:
                drawn[mtext] = mtext.get_text(), Text.get_window_extent(mtext, renderer)

        renderer.draw_text = record
        self.draw()
        return list(drawn.values())


def read_legible_texts(figure):
    """Return the texts of a figure, none of which may be clipped or overlap another."""
    texts = Recorder(figure).read_texts()
    assert [
        text for text, box in texts if not (figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max))
    ] == []
    assert [(a, b) for (a, box), (b, other) in itertools.combinations(texts, 2) if box.overlaps(other)] == []
    return {text for text, _ in texts}


@pytest.fixture(scope="module")
def comparison():
    """Ten clusters of three, whose names would lie on one another."""
    rng = np.random.default_rng(0)
    apart = squareform(pdist(rng.random((10, 2)).repeat(3, axis=0) + 0.01 * rng.random((30, 2)))) / 2
    return analysis.Comparison(NAMES, apart, 0 * apart, np.ones(30), np.zeros(30), True)


@pytest.fixture(scope="module")
def sweep():
    bits = np.random.default_rng(0).random((30, 3, 2))
    return analysis.Sweep(NAMES, (100, 1000, 1010), bits, 0 * bits, True, np.arange(2000), 0)


@pytest.fixture(scope="module")
def history(trained):
    return analysis.History([Measurement("", step, result) for step, result in enumerate(trained.results)])


def test_thirty_runs_are_named_where_there_is_room(comparison, trained):
    assert read_legible_texts(plots.mds_map(comparison)) >= LABELS
    assert {text.split()[0] for text in read_legible_texts(plots.divergence_matrix(comparison))} >= LABELS
    profile = analysis.LayerProfile(NAMES, (trained.results[0],) * 30)
    assert read_legible_texts(plots.layer_profile(profile)) >= LABELS
    runs = make_subjects(open_runs(trained.paths * 10, NAMES), None)
    assert read_legible_texts(finding.state_finding(runs, [], None, []).picture.figure) >= LABELS
    assert sections.describe_renyi(runs).pictures[0].figure.legends == []


def test_a_legend_is_drawn_only_if_it_tells_the_series_apart(comparison, sweep, history):
    assert not any("resnet" in text for text in read_legible_texts(plots.sweep_curves(sweep)))
    assert read_legible_texts(plots.sweep_curves(sweep, groups=GROUPS)) >= GROUP_LABELS
    assert read_legible_texts(plots.mds_map(replace(comparison, groups=GROUPS))) >= GROUP_LABELS
    (key,) = plots.training_curves(dict.fromkeys(NAMES[:11], history)).legends
    assert [text.get_text() for text in key.get_texts()] == ["separation"]


@pytest.mark.parametrize("draw", [plots.mds_map, plots.divergence_matrix])
def test_a_small_axes_leaves_out_the_names_that_would_collide(draw, comparison):
    axes = Figure((7, 3)).add_axes((0.4, 0.2, 0.4, 0.65))
    assert 5 < sum("resnet" in text for text in read_legible_texts(draw(comparison, ax=axes))) < 30


@given(st.lists(st.text("ab1-$\n", max_size=4), min_size=1, max_size=12), st.sampled_from(["", "x" * 30, "x-y" * 9]))
def test_no_two_names_get_one_label(middles, padding):
    labels = shorten_names([padding + middle + padding for middle in middles])
    assert len(set(labels)) == len(middles)
    assert max(map(len, labels)) <= 36


def test_one_odd_name_does_not_spoil_the_others():
    assert set(shorten_names(["baseline", *NAMES])) == {"baseline", *LABELS}


def test_plots_draw_into_the_users_axes_and_change_nothing_else(comparison, sweep, history, trained):
    for draw, found in [
        (plots.mds_map, replace(comparison, groups=GROUPS)),
        (plots.divergence_matrix, comparison),
        (plots.sweep_curves, replace(sweep, names=NAMES[:2])),
        (plots.training_curves, history),
        (plots.layer_profile, analysis.LayerProfile(NAMES[:3], trained.results)),
        (plots.pattern_entropies, analysis.activation_patterns(trained.paths[0])),
    ]:
        figure = Figure((9, 4))
        part = figure.subfigures(1, 2)[1]
        for parent in (figure, part):
            axes, other = parent.subplots(1, 2)
            before = list(figure.axes), [one.get_position().bounds for one in figure.axes]
            assert draw(found, ax=axes) is figure
            assert (figure.axes, [one.get_position().bounds for one in figure.axes]) == before
            assert (axes.has_data(), other.has_data()) == (True, False)
            assert bool(axes.get_legend()) == (draw not in (plots.divergence_matrix, plots.layer_profile))
        assert (figure.get_size_inches().tolist(), figure.get_layout_engine()) == ([9, 4], None)
        assert figure.legends == part.legends == []


def test_a_map_in_shared_axes_of_a_subfigure(comparison):
    figure = Figure((16, 8), layout="constrained")
    axes = figure.subfigures(1, 2)[1].subplots(2, sharex=True, sharey=True)[0]
    assert read_legible_texts(plots.mds_map(comparison, ax=axes)) & LABELS


def test_training_takes_an_axes_for_each_panel(history):
    panels = Figure(layout="constrained").subplots(1, 2)
    texts = read_legible_texts(plots.training_curves(history, ax=panels))
    assert [axes.get_ylabel() for axes in panels] == ["conceptual capacity (bits)", "accuracy"]
    assert {label.get_text()[-1] for label in panels[1].get_yticklabels()} == {"%"}
    assert "separation" in texts
    with pytest.raises(cs.InputError, match="Found a Figure for `ax`"):
        plots.training_curves(history, ax=Figure())
