"""`concap bench` from 4,000 to 60,000 points under one budget, and on each number of cores. It draws the figure."""

import concap_scale as cs
from bench.harness import BENCH, CORES, IMAGES
from concap_scale.analysis import plots

SIZES = (4000, 8000, 15_000, 30_000, 60_000)


def measure(network):
    options = network.options() | {"memory": "3GB", "device": "cpu"}
    by_size = cs.bench(network.model, IMAGES, sizes=SIZES, **options)
    by_workers = cs.bench(network.model, IMAGES, sizes=[10_000], workers=range(1, CORES + 1), **options)
    plots.save_figure(plots.benchmark_curves(by_size), BENCH.parent / "docs" / "figures" / "scaling.png")
    print(by_size, by_workers, sep="\n\n")
    return by_size.to_dict() | {"workers": by_workers.to_dict()["workers"]}
