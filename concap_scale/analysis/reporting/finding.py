"""What a report opens with: a few sentences built from the numbers, every note of doubt, and one figure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.differences import Z_95, Difference, half_width_of_mean
from concap_scale.analysis.given_runs import paired_error
from concap_scale.analysis.groups import members
from concap_scale.analysis.reporting.content import SAMPLING_LIMITS, UNFINISHED, Picture, Subject
from concap_scale.figures import CAPACITY, GREY, new_figure, plain, series

MOST_ROWS = 30


@dataclass(frozen=True)
class Finding:
    headline: str
    sentences: Sequence[str]
    notes: Sequence[str]
    picture: Picture


def _groups(runs: Sequence[Subject]) -> list[list[Subject]]:
    positions = members([str(run.colour) for run in runs])
    return [[runs[i] for i in rows] for rows in positions.values()]


def _bits(group: Sequence[Subject]) -> np.ndarray:
    return np.array([run.result.bits for run in group])


def _amount(bits: float) -> str:
    """Write a difference with two decimals, or with as many as show two digits of it."""
    return f"{bits:z.{min(6, max(2, 1 - math.floor(math.log10(abs(bits) or 1))))}f}"


def _of_one(run: Subject) -> tuple[str, list[str]]:
    result = run.result
    if result.kernel is not None:
        headline = f"The Vendi score of {run.name} is {result.vendi_score:,.1f}, or {result.bits:.2f} bits."
        return headline, [result.reading]
    varied = f"Its {result.n_concepts:,} concepts are as varied as {result.effective_concepts:,.0f} that never agree."
    sentences = [f"{varied} {result.reading}"]
    if result.sampling_error is not None:
        sentences.append(f"Its sampling error is {_amount(result.sampling_error)} bits. {SAMPLING_LIMITS}")
    if len(result.per_class) > 1:
        low, *_, high = sorted(result.per_class, key=lambda entry: entry.bits)
        least, most = (result.class_names.get(entry.target, f"class {entry.target}") for entry in (low, high))
        sentences.append(f"Class by class, it runs from {low.bits:.2f} bits for {least} to {high.bits:.2f} for {most}.")
    sample = f", judged on {result.n_points:,} of its points" if run.store.manifest.problem.samples_its_points else ""
    return f"The conceptual capacity of {run.name} is {result.bits:.2f} bits{sample}.", sentences


def _of_replicates(group: Sequence[Subject]) -> tuple[str, list[str]]:
    bits, half = _bits(group), half_width_of_mean(_bits(group))
    spread = f"The runs lie between {bits.min():.2f} and {bits.max():.2f} bits."
    if half is not None:
        spread += f" The 95% interval of their mean is {bits.mean() - half:.2f} to {bits.mean() + half:.2f}."
    return f"The conceptual capacity of {group[0].group} is {bits.mean():.2f} bits, over {len(bits)} runs.", [spread]


def _of_several(groups: list[list[Subject]], differences: Sequence[Difference]) -> tuple[str, list[str]]:
    """Set the highest group against the lowest."""
    low, *_, high = sorted(groups, key=lambda group: _bits(group).mean())
    top, bottom, gap = high[0].group, low[0].group, _bits(high).mean() - _bits(low).mean()
    of_capacity = [one for one in differences if one.quantity == "capacity"]
    found = next((one for one in of_capacity if {one.first, one.second} == {top, bottom}), None)
    values = f"{_bits(high).mean():.2f} bits against {_bits(low).mean():.2f}"
    sentences = [f"These are the highest and the lowest of {len(groups)}."] if len(groups) > 2 else []
    if (found is None or found.interval is None) and high[0].result.kernel is not None:
        return f"The entropy of {top} against that of {bottom} is {values}.", sentences
    if found is None or found.interval is None:
        cause = (
            "Equal runs show no spread to judge by" if min(len(low), len(high)) > 1 else "One run is too few to tell"
        )
        more = (
            f"That is {_amount(gap)} bits more, or {2**gap:,.{2 if gap < 3 else 0}f} times as many effective concepts."
        )
        error = paired_error(high[0].store, low[0].store) if len(high) == len(low) == 1 else None
        if error is not None:
            more += f" The paired sampling error of that difference is {_amount(error)} bits."
        sentences += [
            more,
            f"{cause} how much of it is the luck of the training seed. For an interval, train each network from "
            "several seeds and report the runs as groups.",
        ]
        return (
            f"Capacity measures {_bits(high).mean():.2f} bits for {top} and {_bits(low).mean():.2f} for {bottom}.",
            sentences,
        )
    start, end = found.interval if found.first == top else (-found.interval[1], -found.interval[0])
    over = f"{len(high)} runs each" if len(high) == len(low) else f"{len(high)} and {len(low)} runs"
    if found.paired:
        over += ", taken in pairs"
    sentences.append(
        f"The means are {values}. With {over}, the 95% interval of the difference is "
        f"{_amount(start)} to {_amount(end)}."
    )
    if len(groups) > 2:
        sentences.append(
            f"Of the {len(of_capacity)} pairs of groups, {sum(one.is_clear for one in of_capacity)} differ clearly, "
            "with Holm's correction for the number of tests."
        )
    if found.is_clear:
        return f"Capacity is {_amount(gap)} bits higher for {top} than for {bottom}.", sentences
    if start <= 0:
        sentences.append("More runs would narrow that interval.")
    elif gap <= found.numerical_half_width:
        sentences.append("The solver's error could account for it.")
    else:
        sentences.append(f"Among {len(differences)} tests, chance could account for it. More runs would tell.")
    return f"These runs show no clear difference in capacity between {top} and {bottom}.", sentences


def _asides(runs: Sequence[Subject], comparison: Comparison | None) -> Iterator[str]:
    if accuracies := [run.result.accuracy for run in runs if run.result.accuracy is not None]:
        span = " to ".join(dict.fromkeys(f"{value:.1%}" for value in (min(accuracies), max(accuracies))))
        yield f"Accuracy on the measured points is {span}."
    if comparison and comparison.against:
        yield f"Kendall's tau of capacity against {comparison.against.metric} is {comparison.against.overall}."
    elif comparison and comparison.within and comparison.between:
        within, between = (
            np.mean([s.mean for s in found.values()]) for found in (comparison.within, comparison.between)
        )
        yield f"The mean divergence is {within:.3f} bits within a group, and {between:.3f} between groups."
    elif comparison and len(comparison.names) == 2:
        yield f"The conceptual divergence of the two is {comparison.divergence[0, 1]:.3f} bits, on a scale of 0 to 1."


def _doubts(runs: Sequence[Subject]) -> Iterator[str]:
    """Give each distinct note once, after the names of the runs that have it."""
    holders = defaultdict(list)
    for run in runs:
        for note in dict.fromkeys(run.result.notes if run.result.converged else [*run.result.notes, UNFINISHED]):
            holders[note].append(run.name)
    for note, names in holders.items():
        yield note if len(runs) == 1 else f"{'Every run' if len(names) == len(runs) else ', '.join(names)}: {note}"


def capacity_by_group(groups: list[list[Subject]]) -> Figure:
    """Draw a row for each group: its runs as marks, and its mean in a bar that spans the mean's 95% interval."""
    figure, axes = new_figure(CAPACITY, size=(5.2, 1.5 + 0.3 * min(len(groups), MOST_ROWS)))
    replicated = any(len(group) > 1 for group in groups)
    for row, group in enumerate(groups):
        bits, look = _bits(group), series(group[0].colour, size=6)
        if not replicated:
            reach = Z_95 * (group[0].result.sampling_error or 0)
            axes.barh(row, bits[0], 0.55, color=look["color"], xerr=reach or None)
            axes.annotate(f"{bits[0]:.2f}", (bits[0] + reach, row), (4, 0), textcoords="offset points", va="center")
            continue
        if (half := half_width_of_mean(bits)) is not None:
            axes.barh(row, 2 * half, 0.5, bits.mean() - half, color=look["color"], alpha=0.2)
        axes.vlines(bits.mean(), row - 0.25, row + 0.25, color=look["color"], linewidth=2)
        axes.plot(
            bits, row + 0.3 * ((np.arange(len(bits)) + 0.5) / len(bits) - 0.5), ls="", mec="white", mew=0.5, **look
        )
    if replicated:
        axes.use_sticky_edges = False
    else:
        ceiling = max(math.log2(run.result.n_concepts) for (run,) in groups)
        axes.axvline(ceiling, color=GREY, linestyle=":", linewidth=1)
        axes.annotate("log₂ N", (ceiling, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom", color=GREY)
        axes.set_xlim(0, 1.14 * max(1, ceiling))
    shown = range(0, len(groups), math.ceil(len(groups) / MOST_ROWS))
    axes.set_yticks(shown, [plain(groups[row][0].group) for row in shown])
    axes.set_ylim(len(groups) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    return figure


def finding(
    runs: Sequence[Subject],
    differences: Sequence[Difference],
    comparison: Comparison | None,
    notes: Sequence[str],
    *,
    are_alike: bool = True,
) -> Finding:
    groups = _groups(runs)
    if not are_alike:
        headline, sentences = (
            f"These {len(runs)} runs measure different quantities, so they are not ranked.",
            list[str](),
        )
    elif len(groups) > 1:
        headline, sentences = _of_several(groups, differences)
    else:
        headline, sentences = _of_replicates(runs) if len(runs) > 1 else _of_one(runs[0])
    caption = "The dotted line is the ceiling, where no two concepts agree on any point."
    if any(run.result.sampling_error for run in runs):
        caption += " A black line spans 1.96 sampling errors each way."
    if len(groups) < len(runs):
        caption = "A mark is one run. A line is its group's mean, in a bar that spans the 95% interval of that mean."
    picture = Picture("capacity", capacity_by_group(groups), caption)
    return Finding(headline, [*sentences, *_asides(runs, comparison)], [*notes, *_doubts(runs)], picture)
