"""Strong scaling: a whole run on 10,000 points against the number of workers, with one thread each."""

import concap_scale as cs
from bench.harness import CORES, IMAGES, timed


def measure(network):
    def run(n, workers):
        options = network.options() | {"device": "cpu", "solver": "lanczos"}
        cs.capacity(network.model, IMAGES, limit=n, workers=workers, **options)

    run(700, CORES)  # warm
    seconds = {k: timed(lambda k=k: run(10_000, k))[0] for k in (1, 2, 4, 8, 16, 32, 64) if k <= CORES}
    return {"workers": [{"workers": k, "seconds": t, "speed_up": seconds[1] / t} for k, t in seconds.items()]}
