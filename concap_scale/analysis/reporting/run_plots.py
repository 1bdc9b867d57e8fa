"""Figures of finished runs, each run a series. A figure that no run has anything for is None."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from concap_scale.output.figures import CAPACITY, GREY, legend, new_figure, series, style
from concap_scale.runs.result import Result
from concap_scale.spectrum import Spectrum
from concap_scale.spectrum.quadrature import entropy_terms

RENYI_ORDERS = (1, 1.5, 2, 3, 4, 8, math.inf)
Named = Sequence[tuple[str, Result]]


def density(spectrum: Spectrum) -> tuple[np.ndarray, np.ndarray]:
    """Descending eigenvalues, and how many each stands for: 1 for a known one, any number for a node of the tail.

    The tail's weights are tilted by a line so that its count and its trace are exact, as the solver does.
    """
    known, (nodes, weights) = spectrum.eigenvalues, spectrum.tail()
    if len(nodes):
        scale = np.abs(nodes).max(initial=np.finfo(float).tiny)
        line = np.stack([np.ones_like(nodes), nodes / scale])
        wanted = np.array([spectrum.size - len(known), (1 - known.sum()) / scale])
        tilt = np.linalg.lstsq((line * weights) @ line.T, wanted - line @ weights, rcond=1e-14)[0]
        weights = np.maximum(0, weights * (1 + tilt @ line))
    return np.concatenate([known, nodes]), np.concatenate([np.ones(len(known)), weights])


def _against_rank(runs: Named, ylabel: str, *, cumulative: bool) -> Figure:
    figure, axes = new_figure("rank", ylabel)
    handles = []
    for index, (_, result) in enumerate(runs):
        (values, counts), known = density(result.spectrum), len(result.eigenvalues)
        ranks = np.maximum(1, np.cumsum(counts))
        visible = np.where(values > 1e-12, values, np.nan)  # the rest are zeros, as far as rounding can tell
        heights = np.cumsum(counts * entropy_terms(values)) if cumulative else visible
        head, tail = slice(known), slice(max(0, known - 1), None)
        handles += axes.plot(ranks[head], heights[head], **series(index), markevery=slice(0, 8))
        axes.plot(ranks[tail], heights[tail], "--", color=series(index)["color"], linewidth=1.2)
    axes.set(xscale="log", yscale="linear" if cumulative else "log")
    legend(axes, handles, [name for name, _ in runs])
    return figure


def spectrum(runs: Named) -> Figure:
    return _against_rank(runs, "eigenvalue of the density matrix", cumulative=False)


def cumulative_entropy(runs: Named) -> Figure:
    return _against_rank(runs, "entropy up to this rank (bits)", cumulative=True)


def convergence(runs: Named) -> Figure | None:
    iterated = [(i, name, result) for i, (name, result) in enumerate(runs) if result.spectrum.entropy.history]
    if not iterated:
        return None
    figure, handles = Figure((6.4, 4.0), layout="constrained"), []
    left, right = figure.subplots(1, 2)
    for index, _, result in iterated:
        passes, bits, half_width = np.array(result.spectrum.entropy.history).T
        handles += left.plot(passes, bits, **series(index))
        left.fill_between(passes, bits - half_width, bits + half_width, color=series(index)["color"], alpha=0.2, lw=0)
        right.semilogy(passes, half_width, **series(index))
    for axes, ylabel in ((left, CAPACITY), (right, "half-width of the numerical interval (bits)")):
        style(axes, "passes", ylabel).xaxis.set_major_locator(MaxNLocator(6, integer=True))
    legend(left, handles, [name for _, name, _ in iterated])
    return figure


def per_class(runs: Named) -> Figure | None:
    """A dotted line is the run's separation."""
    targeted = [(index, name, result) for index, (name, result) in enumerate(runs) if result.per_class]
    if not targeted:
        return None
    figure, axes = new_figure("class", "capacity of the class by itself (bits)")
    targets, handles = sorted({entry.target for _, _, result in targeted for entry in result.per_class}), []
    for position, (index, _, result) in enumerate(targeted):
        places = np.searchsorted(targets, [entry.target for entry in result.per_class])
        offset = 0.6 * ((position + 0.5) / len(targeted) - 0.5)
        handles += axes.plot(places + offset, [entry.bits for entry in result.per_class], ls="", **series(index))
        axes.axhline(result.separation or 0, color=series(index)["color"], linestyle=":", linewidth=1)
    every = math.ceil(len(targets) / 20)
    axes.set_xticks(range(0, len(targets), every), map(str, targets[::every]))
    axes.set_xlim(-0.5, len(targets) - 0.5)
    legend(axes, handles, [name for _, name, _ in targeted])
    return figure


def renyi(runs: Named) -> Figure:
    figure, axes = new_figure("order", "Rényi entropy (bits)")
    handles, places = [], range(len(RENYI_ORDERS))
    for index, (_, result) in enumerate(runs):
        found = [result.renyi(order) for order in RENYI_ORDERS]
        handles += axes.plot(places, [estimate.bits for estimate in found], **series(index))
        axes.vlines(places, *zip(*(estimate.interval for estimate in found), strict=True), color=GREY, linewidth=1)
    axes.set_xticks(places, [f"{order:g}".replace("inf", "∞") for order in RENYI_ORDERS])
    axes.set_ylim(bottom=0)
    legend(axes, handles, [name for name, _ in runs])
    return figure
