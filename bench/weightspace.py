"""The figures in docs/weightspace.md: thresholds with their seed spread, and the finite-size experiment."""

import platform
import time
from dataclasses import asdict

import numpy as np

from concap_scale.weightspace import Machine, experiment, thresholds

MACHINES = [("parity", k) for k in (2, 3, 5, 100)] + [("committee", k) for k in (3, 5, 11, 101)]
N_SEEDS = 3


def threshold_row(kind: str, hidden: int) -> dict[str, object]:
    n_seeds = N_SEEDS if Machine(kind, hidden).is_sampled else 1
    start = time.process_time()
    runs = [asdict(thresholds(Machine(kind, hidden, seed))) for seed in range(n_seeds)]
    seconds = (time.process_time() - start) / n_seeds
    names = [name for name in ("alpha_rsb", "alpha_d", "alpha_c", "alpha_r") if runs[0][name] is not None]
    spread = {name: float(np.ptp([run[name] for run in runs])) for name in names} if n_seeds > 1 else None
    return {"machine": kind, "hidden": hidden, **runs[0], "seed_range": spread, "cpu_seconds": seconds}


def measure():
    return {
        "platform": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "thresholds": [threshold_row(*machine) for machine in MACHINES],
        "experiment": {
            kind: [asdict(row) for row in experiment(Machine(kind, 3), 1, instances=40)]
            for kind in ("parity", "committee")
        },
    }
