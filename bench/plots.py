"""Figures for the docs, drawn from bench/results alone."""

import json

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from bench.harness import BENCH, RESULTS

COLOURS = {"concepts": "#0072b2", "labels": "#009e73", "similarity": "#d55e00", "spectrum": "#cc79a7"}
LINES = {"implicit": "o-", "tiles": "s--"}


def load(part):
    return json.loads((RESULTS / f"{part}.json").read_text())


def draw():
    cases, scaling, speeds = load("budgets")["cases"], load("scaling"), load("workers")["workers"]
    figure = Figure(figsize=(14, 7), layout="constrained")
    (memory, seconds, sampled), (passes, workers, sampled_seconds) = figure.subplots(2, 3)
    for route, line in LINES.items():
        for stage, colour in COLOURS.items():
            rows = [case for case in cases if case["route"] == route and stage in case["stage_seconds"]]
            if rows:
                sizes, style = [row["n"] for row in rows], {"color": colour, "label": f"{stage}, {route}"}
                memory.plot(sizes, [row["peak_bytes_by_stage"][stage] / 1e9 for row in rows], line[0], **style)
                seconds.plot(sizes, [row["stage_seconds"][stage] for row in rows], line, **style)
    sizes = sorted({case["n"] for case in cases})
    memory.plot(sizes, [8 * n * n / 1e9 for n in sizes], ":", color="grey")
    memory.annotate("dense float64", (sizes[-2], 8 * sizes[-2] ** 2 / 1e9), color="grey", ha="right", va="bottom")
    memory.set(title="Peak memory by stage (budgets of 1.5 to 8 GB)", ylabel="GB")
    seconds.set(title="Time by stage", ylabel="seconds")
    figure.legend(*seconds.get_legend_handles_labels(), loc="outside upper center", fontsize="small", ncols=4)

    rows = scaling["passes"]
    passes.plot([row["n"] for row in rows], [row["seconds_per_pass"] for row in rows], "o-", label="implicit pass")
    dense = [row["seconds_per_pass"] / row["over_dense"] for row in rows]
    passes.plot([row["n"] for row in rows], dense, ":", color="grey", label="dense float32 product")
    passes.set(title=f"One pass grows as N^{scaling['exponent']:.2f}", ylabel="seconds")
    passes.legend()
    many = load("million")["cases"]
    for axes, key, unit in ((sampled, "peak_bytes_by_stage", 1e9), (sampled_seconds, "stage_seconds", 1)):
        for stage in ("labels", "spectrum"):
            axes.plot([case["n"] for case in many], [case[key][stage] / unit for case in many], "o-", c=COLOURS[stage])
    sampled.set(title="Peak memory with M = 8,000 (budget of 8 GB)", ylabel="GB")
    sampled_seconds.set(title="Time with M = 8,000; labels include the tangents", ylabel="seconds")
    for axes in (memory, seconds, passes, sampled, sampled_seconds):
        axes.set(
            xscale="log", yscale="log", xlabel="N", xticks=sorted({n for line in axes.lines for n in line.get_xdata()})
        )
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis, pattern in ((axes.xaxis, "{x:,.0f}"), (axes.yaxis, "{x:g}")):
            axis.set(major_formatter=StrMethodFormatter(pattern), minor_formatter=NullFormatter())

    counts = [row["workers"] for row in speeds]
    workers.plot(counts, [row["speed_up"] for row in speeds], "o-", label="whole run, N = 10,000")
    workers.plot(counts, counts, ":", color="grey", label="ideal")
    workers.set(title="Strong scaling", xlabel="workers", ylabel="speed-up", xticks=counts)
    workers.legend()
    figure.savefig(BENCH.parent / "docs" / "figures" / "scaling.png", dpi=90)
