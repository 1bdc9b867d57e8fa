"""What a report opens with: a few sentences built from the numbers, every note of doubt, and one figure."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from concap_scale.analysis import plots
from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.given_runs import explain_unlike, find_mismatch, list_lesser_differences, paired_error
from concap_scale.analysis.groups import Z_95, Difference, estimate_error
from concap_scale.analysis.history import History
from concap_scale.analysis.reporting.page import SAMPLING_LIMITS, UNFINISHED, Finding, Picture, Subject
from concap_scale.analysis.studies import Study
from concap_scale.analysis.sweeps import Sweep
from concap_scale.figures import CAPACITY, COLOURS, GREY, name_ticks, new_figure, series

MOST_ROWS = 40


def _split_into_groups(runs: Sequence[Subject]) -> list[list[Subject]]:
    return [[run for run in runs if run.colour == colour] for colour in dict.fromkeys(run.colour for run in runs)]


def _get_bits(group: Sequence[Subject]) -> np.ndarray:
    return np.array([run.result.bits for run in group])


def _format_bits(bits: float) -> str:
    """Write a difference with two decimals, or with as many as show two digits of it."""
    return f"{bits:z.{min(6, max(2, 1 - math.floor(math.log10(abs(bits) or 1))))}f}"


def _describe_one(run: Subject) -> tuple[str, list[str]]:
    result = run.result
    if result.kernel is not None:
        headline = f"The Vendi score of {run.name} is {result.vendi_score:,.1f}, or {result.bits:.2f} bits."
        return headline, [result.reading]
    varied = f"Its {result.n_concepts:,} concepts are as varied as {result.effective_concepts:,.0f} that never agree."
    sentences = [f"{varied} {result.reading}"]
    if result.sampling_error is not None:
        sentences.append(f"Its sampling error is {_format_bits(result.sampling_error)} bits. {SAMPLING_LIMITS}")
    if len(result.per_class) > 1:
        low, *_, high = sorted(result.per_class, key=lambda entry: entry.bits)
        least, most = (result.class_names.get(entry.target, f"class {entry.target}") for entry in (low, high))
        sentences.append(f"Class by class, it runs from {low.bits:.2f} bits for {least} to {high.bits:.2f} for {most}.")
    sample = f", judged on {result.n_points:,} of its points" if run.problem.samples_its_points else ""
    return f"The conceptual capacity of {run.name} is {result.bits:.2f} bits{sample}.", sentences


def _describe_replicates(group: Sequence[Subject]) -> tuple[str, list[str]]:
    bits = _get_bits(group)
    spread = f"The runs lie between {bits.min():.2f} and {bits.max():.2f} bits."
    if error := estimate_error(bits):
        half = error.half_width
        spread += f" The 95% interval of their mean is {bits.mean() - half:.2f} to {bits.mean() + half:.2f}."
    return f"The conceptual capacity of {group[0].group} is {bits.mean():.2f} bits, over {len(bits)} runs.", [spread]


def _describe_untested(high: Sequence[Subject], low: Sequence[Subject]) -> tuple[str, list[str]]:
    """Describe two groups whose difference has no interval, without claiming that it would survive retraining."""
    top, bottom, most, least = high[0].group, low[0].group, _get_bits(high).mean(), _get_bits(low).mean()
    if high[0].result.kernel is not None:
        return f"The entropy of {top} against that of {bottom} is {most:.2f} bits against {least:.2f}.", []
    gap = most - least
    ratio = f"{2**gap:,.2f}" if gap < 3 else f"{2**gap:,.0f}"
    more = f"That is {_format_bits(gap)} bits more, or {ratio} times as many effective concepts."
    error = paired_error(high[0].store, low[0].store) if len(high) == len(low) == 1 else None
    if error is not None:
        more += f" The paired sampling error of that difference is {_format_bits(error)} bits."
    cause = "Equal runs show no spread to judge by" if min(len(low), len(high)) > 1 else "One run is too few to tell"
    advice = (
        f"{cause} how much of it is the luck of the training seed. For an interval, train each network from "
        "several seeds and report the runs as groups."
    )
    return f"Capacity measures {most:.2f} bits for {top} and {least:.2f} for {bottom}.", [more, advice]


def _describe_extremes(groups: list[list[Subject]], differences: Sequence[Difference]) -> tuple[str, list[str]]:
    """Set the highest group against the lowest."""
    low, *_, high = sorted(groups, key=lambda group: _get_bits(group).mean())
    top, bottom, most, least = high[0].group, low[0].group, _get_bits(high).mean(), _get_bits(low).mean()
    of_capacity = [one for one in differences if one.quantity == "capacity"]
    found = next((one for one in of_capacity if {one.first, one.second} == {top, bottom}), None)
    sentences = [f"These are the highest and the lowest of {len(groups)}."] if len(groups) > 2 else []
    if found is None or found.interval is None:
        headline, further = _describe_untested(high, low)
        return headline, sentences + further
    start, end = found.interval if found.first == top else (-found.interval[1], -found.interval[0])
    over = f"{len(high)} runs each" if len(high) == len(low) else f"{len(high)} and {len(low)} runs"
    if found.paired:
        over += ", taken in pairs"
    sentences.append(
        f"The means are {most:.2f} bits against {least:.2f}. With {over}, the 95% interval of the difference is "
        f"{_format_bits(start)} to {_format_bits(end)}."
    )
    if len(groups) > 2:
        sentences.append(
            f"Of the {len(of_capacity)} pairs of groups, {sum(one.is_clear for one in of_capacity)} differ clearly, "
            "with Holm's correction for the number of tests."
        )
    if found.is_clear:
        return f"Capacity is {_format_bits(most - least)} bits higher for {top} than for {bottom}.", sentences
    if start <= 0:
        sentences.append("More runs would narrow that interval.")
    elif most - least <= found.numerical_half_width:
        sentences.append("The solver's error could account for it.")
    else:
        sentences.append(f"Among {len(differences)} tests, chance could account for it. More runs would tell.")
    return f"These runs show no clear difference in capacity between {top} and {bottom}.", sentences


def _list_asides(runs: Sequence[Subject], comparison: Comparison | None) -> Iterator[str]:
    if accuracies := [run.result.accuracy for run in runs if run.result.accuracy is not None]:
        span = " to ".join(dict.fromkeys(f"{value:.1%}" for value in (min(accuracies), max(accuracies))))
        yield f"Accuracy on the measured points is {span}."
    if comparison and comparison.against:
        yield f"Kendall's tau of capacity against {comparison.against.metric} is {comparison.against.overall}."
    elif comparison and comparison.within and comparison.between:
        within = np.mean([spread.mean for spread in comparison.within.values()])
        between = np.mean([spread.mean for spread in comparison.between.values()])
        yield f"The mean divergence is {within:.3f} bits within a group, and {between:.3f} between groups."
    elif comparison and len(comparison.names) == 2:
        yield f"The conceptual divergence of the two is {comparison.divergence[0, 1]:.3f} bits, on a scale of 0 to 1."


def list_doubts(
    runs: Sequence[Subject], comparison: Comparison | None, sweep: Sweep | None, groups: dict[str, list[History]]
) -> Iterator[str]:
    """Yield what casts doubt on the page, apart from the notes of the runs themselves."""
    if unlike := explain_unlike(runs):
        yield f"{unlike} So this page does not rank them."
    elif reason := find_mismatch(runs):
        yield f"{reason} A difference in capacity may come from that, and not from the networks."
    else:
        yield from list_lesser_differences(runs)
    for title, found in (("Comparison", comparison), ("Capacity against N", sweep)):
        if found and not found.converged:
            yield f"{title}: {UNFINISHED}"
    histories = [one for own in groups.values() for one in own]
    # What the options change is said once, by the last step. Doubts may belong to any step.
    last_results = [one.results[-1] for one in histories]
    notes = [note for last in last_results for note in last.notes if note not in last.doubts]
    notes += [note for one in histories for note in (*one.notes, *one.doubts)]
    notes += [UNFINISHED for one in histories if not one.converged]
    yield from (f"Training: {note}" for note in dict.fromkeys(notes))


def _list_own_notes(runs: Sequence[Subject]) -> Iterator[str]:
    """Yield each distinct note of the runs once, after the names of the runs that have it."""
    holders = defaultdict(list)
    for run in runs:
        for note in dict.fromkeys(run.result.notes if run.result.converged else [*run.result.notes, UNFINISHED]):
            holders[note].append(run.name)
    for note, names in holders.items():
        yield note if len(runs) == 1 else f"{'Every run' if len(names) == len(runs) else ', '.join(names)}: {note}"


def _draw_groups(groups: list[list[Subject]]) -> Figure:
    """Draw a row for each group: its runs as marks, and its mean in a bar that spans the mean's 95% interval."""
    figure, axes = new_figure(CAPACITY, size=(5.2, 1.5 + min(0.3 * len(groups), 0.15 * MOST_ROWS)))
    replicated = any(len(group) > 1 for group in groups)
    for row, group in enumerate(groups):
        bits, look = _get_bits(group), series(group[0].colour, size=6, among=len(groups))
        if not replicated:
            reach = Z_95 * (group[0].result.sampling_error or 0)
            axes.barh(row, bits[0], 0.55, color=look["color"], xerr=reach or None)
            if len(groups) <= MOST_ROWS:
                end = bits[0] + reach, row
                axes.annotate(f"{bits[0]:.2f}", end, (4, 0), textcoords="offset points", va="center", size=9)
            continue
        if error := estimate_error(bits):
            axes.barh(row, 2 * error.half_width, 0.5, bits.mean() - error.half_width, color=look["color"], alpha=0.2)
        axes.vlines(bits.mean(), row - 0.25, row + 0.25, color=look["color"], linewidth=2)
        heights = row + 0.3 * ((np.arange(len(bits)) + 0.5) / len(bits) - 0.5)
        axes.plot(bits, heights, ls="", mec="white", mew=0.5, **look)
    if replicated:
        axes.use_sticky_edges = False
    else:
        ceiling = max(math.log2(run.result.n_concepts) for (run,) in groups)
        axes.axvline(ceiling, color=GREY, linestyle=":", linewidth=1)
        axes.annotate("log₂ N", (ceiling, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom", color=GREY)
        axes.set_xlim(0, 1.14 * max(1, ceiling))
    name_ticks(axes.yaxis, range(len(groups)), [group[0].group for group in groups])
    axes.set_ylim(len(groups) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    return figure


def state_finding(
    runs: Sequence[Subject], differences: Sequence[Difference], comparison: Comparison | None, notes: Sequence[str]
) -> Finding:
    """Say what the runs show. The runs' own notes follow the given `notes`."""
    groups = _split_into_groups(runs)
    sentences: list[str] = []
    if explain_unlike(runs):
        headline = f"These {len(runs)} runs measure different quantities, so they are not ranked."
    elif len(groups) > 1:
        headline, sentences = _describe_extremes(groups, differences)
    elif len(runs) > 1:
        headline, sentences = _describe_replicates(runs)
    else:
        headline, sentences = _describe_one(runs[0])
    caption = "The dotted line is the ceiling, where no two concepts agree on any point."
    if len(groups) < len(runs):
        caption = "A mark is one run. A line is its group's mean, in a bar that spans the 95% interval of that mean."
    elif any(run.result.sampling_error for run in runs):
        caption += " A black line spans 1.96 sampling errors each way."
    if len(groups) > len(COLOURS):
        caption += f" The figures tell up to {len(COLOURS)} runs or groups apart, so these share one colour."
    picture = Picture("capacity", _draw_groups(groups), caption)
    return Finding(headline, [*sentences, *_list_asides(runs, comparison)], [*notes, *_list_own_notes(runs)], picture)


def state_ranking(runs: Sequence[Subject], study: Study, notes: Sequence[str]) -> Finding:
    """Say how well capacity ranks a study's networks, and which measures are clearly better or worse."""
    against = study.against
    headline = f"Among {against.overall.count} networks, capacity's tau with {against.metric} is {against.overall}."
    intervals = {name: found.difference_interval for name, found in against.measures.items()}
    better = [name for name, interval in intervals.items() if interval and interval[0] > 0]
    worse = [name for name, interval in intervals.items() if interval and interval[1] < 0]
    verdicts = [f"Clearly higher than capacity's: {', '.join(better) or 'none'}."]
    verdicts.append(f"Clearly lower: {', '.join(worse) or 'none'}.")
    method = (
        "Kendall's tau is 1 if a measure puts the networks in the metric's order, and -1 for the opposite order. "
        "Theory expects each measure to rise with the gap. The intervals take the networks as independent draws, and "
        "are not corrected for the number of measures."
    )
    picture = Picture("measures", plots.measure_panels(study), "A mark is one network. Bars span 1.96 standard errors.")
    notes = [*against.doubts, *against.lacking, *study.notes, *notes, *_list_own_notes(runs)]
    return Finding(headline, [" ".join(verdicts), method], notes, picture, against.table())
