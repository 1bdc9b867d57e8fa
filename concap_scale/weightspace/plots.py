"""Figures of the results. Each function returns a Matplotlib figure and touches no global state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from concap_scale.figures import COLOURS, new_figure, series, style
from concap_scale.weightspace.bayes import Learning
from concap_scale.weightspace.finite_size import FiniteSizeMean
from concap_scale.weightspace.machine import Flag, Machine
from concap_scale.weightspace.random_labels import Storage, VolumeClass, storage, thresholds

Solved = Storage | Learning | VolumeClass

BLUE, ORANGE, GREEN = COLOURS[:3]
LOAD, ENTROPY = r"load $\alpha$", "nats per weight"
SYMBOLS = {
    "n_r": r"$\mathcal{N}_R$",
    "n_d": r"$\mathcal{N}_D$",
    "n_d_1rsb": r"$\mathcal{N}_D$, one step",
    "g": "$G(1)$",
    "g_r": "$G(r)$",
    "s_g": "$S_G$",
    "m_d": r"$\mathcal{M}_D$",
    "eps_g": r"$\epsilon_g$",
    "q": "$q$",
    "q1": "$q_1$",
    "q_star": "$q_*$",
    "q_star_1rsb": "$q_*'$",
}
DASHED = r"dashed: replica symmetric beyond $\alpha_{RSB}$"


def paper_figure(
    hidden: int = 3, seed: int = 0, progress: Callable[[int, int], None] | None = None, *, ax: Axes | None = None
) -> Figure:
    """Draw figure 1 of the paper: N_R and N_D of both machines, with the parity machine's overlaps as an inset."""
    machines = Machine("parity", hidden), Machine("committee", hidden, seed)
    limits = [thresholds(machine) for machine in machines]
    grids = []
    for limit in limits:
        marks = [limit.alpha_rsb, limit.alpha_rsb + 1e-4, limit.alpha_d, limit.alpha_d_1rsb or 0]
        grids.append(np.union1d(limit.alpha_r * np.linspace(0, 1, 48) ** 1.5, marks))
    curves: list[list[Storage]] = [[], []]
    for machine, grid, curve in zip(machines, grids, curves, strict=True):
        for alpha in grid:
            curve.append(storage(machine, alpha))
            if progress:
                progress(sum(map(len, curves)), sum(map(len, grids)))

    figure, axes = new_figure(size=(7.5, 5.2), ax=ax)
    for machine, curve, colour, width in zip(machines, curves, (BLUE, ORANGE), (2.4, 1.2), strict=True):
        _draw_curve(axes, curve, "alpha", "n_r", color=colour, linewidth=width, label=machine.kind)
        _draw_curve(axes, curve, "alpha", "n_d", color=colour, linewidth=width, label=None)
    _draw_curve(axes, curves[0], "alpha", "n_d_1rsb", color=GREEN, linewidth=2.4, label="parity, one step")
    for name in ("n_r", "n_d"):
        peak = max(curves[0], key=lambda row: getattr(row, name))
        place = peak.alpha, getattr(peak, name)
        axes.annotate(SYMBOLS[name], place, (0, 8), textcoords="offset points", ha="center", size=13)
    top = max(row.n_r or 0 for row in curves[0])
    axes.set(xlabel=LOAD, ylabel=ENTROPY, xlim=(0, 1.08 * limits[0].alpha_r), ylim=(0, 1.55 * top))
    axes.set_title(f"Internal representations, K = {hidden} ({DASHED})", size=11)
    axes.legend(loc="upper left", frameon=False)

    inset = axes.inset_axes((0.64, 0.65, 0.34, 0.32))
    near = [row for row in curves[0] if row.alpha > 0.7 * limits[0].alpha_rsb]
    for name, colour in (("q_star_1rsb", GREEN), ("q_star", BLUE), ("q1", "black")):
        _draw_curve(inset, near, "alpha", name, color=colour, linewidth=1.2)
    inset.tick_params(labelsize=8)
    inset.set_xlabel(r"$\alpha$", size=9, labelpad=0)
    inset.legend(loc="lower right", frameon=False, fontsize=9, title="parity", title_fontsize=9)
    return figure


def storage_figure(machine: Machine, rows: Sequence[Storage]) -> Figure:
    panels = {ENTROPY: ("n_r", "n_d", "n_d_1rsb"), "overlap": ("q", "q_star", "q1", "q_star_1rsb")}
    return _draw_against_load(f"{_name_machine(machine)} ({DASHED})", rows, panels)


def learning_figure(machine: Machine, rows: Sequence[Learning]) -> Figure:
    panels = {"Gibbs error": ("eps_g",), ENTROPY: ("s_g", "m_d"), "overlap": ("q", "q_star")}
    return _draw_against_load(_name_machine(machine), rows, panels)


def spectrum_figure(machine: Machine, alpha: float, rows: Sequence[VolumeClass]) -> Figure:
    figure, axes = new_figure(r"size $w = (1/N) \ln V$", ENTROPY)
    _draw_curve(axes, sorted(rows, key=lambda row: row.r), "w", "entropy", marker=".", label=r"$\mathcal{N}(w)$")
    for row in rows:
        if row.r == 0 and row.entropy is not None:
            axes.axhline(row.entropy, color="grey", linestyle=":", label=SYMBOLS["n_r"])
        if row.r == 1 and row.w is not None and row.entropy is not None:
            axes.plot(row.w, row.entropy, "o", color=ORANGE, label=SYMBOLS["n_d"])
    note = f"\n({DASHED})" if any(Flag.BEYOND_RSB in row.flags for row in rows) else ""
    axes.set_title(rf"{_name_machine(machine)}, $\alpha$ = {alpha:g}{note}")
    _add_legend(axes)
    return figure


def experiment_figure(machine: Machine, alpha: float, rows: Sequence[FiniteSizeMean]) -> Figure:
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    figure.suptitle(rf"{_name_machine(machine)}, $\alpha$ = {alpha:g}: means and standard errors")
    legend: dict[str, Artist] = {}
    for place, name in enumerate(dict.fromkeys(row.quantity for row in rows), 1):
        axes, own = style(figure.add_subplot(2, 3, place)), [row for row in rows if row.quantity == name]
        inverse = np.array([1 / row.size if row.size else 0 for row in own])
        means, errors = _read_column(own, "mean"), _read_column(own, "error")
        for index, (chosen, label) in enumerate(((inverse > 0, "measured"), (inverse == 0, "line in 1/n"))):
            if np.isfinite(means[chosen]).any():
                axes.errorbar(inverse[chosen], means[chosen], errors[chosen], ls="", label=label, **series(index))
        if name == "n_r":
            axes.plot(inverse, _read_column(own, "cover"), "x:", color=GREEN, label="Cover's count")
        if own[0].theory is not None:
            outside = {Flag.BEYOND_RSB, Flag.NEGATIVE_ENTROPY} & set(own[0].flags)
            label = "theory, out of range" if outside else "theory"
            axes.axhline(own[0].theory, color="grey", linestyle="--" if outside else "-", label=label)
        axes.set(xlabel="1/n", ylabel=SYMBOLS[name], xlim=(-0.03, inverse.max() + 0.03))
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_against_load(title: str, rows: Sequence[Storage | Learning], panels: Mapping[str, Sequence[str]]) -> Figure:
    figure = Figure(figsize=(4 * len(panels), 3.6), layout="constrained")
    figure.suptitle(title, size=11)
    rows = sorted(rows, key=lambda row: row.alpha)
    for place, (label, names) in enumerate(panels.items(), 1):
        axes = style(figure.add_subplot(1, len(panels), place), LOAD, label)
        for name in names:
            _draw_curve(axes, rows, "alpha", name, marker=".", markersize=4)
        _add_legend(axes)
    return figure


def _draw_curve(axes: Axes, rows: Sequence[Solved], x_name: str, y_name: str, **style: Any) -> None:
    """Draw one line, dashed where it is a replica-symmetric value that is not exact."""
    x, y = _read_column(rows, x_name), _read_column(rows, y_name)
    if not np.isfinite(x + y).any():
        return
    one_step = y_name in ("n_d_1rsb", "q1", "q_star_1rsb")
    exact = np.array([one_step or Flag.BEYOND_RSB not in row.flags for row in rows])
    (line,) = axes.plot(x, np.where(exact, y, np.nan), **{"label": SYMBOLS.get(y_name), **style})
    beyond = ~exact | np.append(~exact[1:], False)
    axes.plot(x, np.where(beyond, y, np.nan), **{**style, "label": None, "color": line.get_color(), "ls": "--"})


def _read_column(rows: Sequence[Solved | FiniteSizeMean], name: str) -> np.ndarray:
    return np.array([getattr(row, name) for row in rows], dtype=float)


def _add_legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize=9)


def _name_machine(machine: Machine) -> str:
    return f"{machine.kind.capitalize()} machine, K = {machine.hidden}"
