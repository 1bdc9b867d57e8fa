"""What a benchmark found: its rows, their growth, the projection, and how they are shown."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from concap_scale.tables import Table, Tabular, duration, human_bytes

# The stages as a benchmark shows them. Those that are not named here copy the inputs, or test the model on other data.
_SHOWN_AS = {
    **dict.fromkeys(("features", "eval_features", "concepts"), "tangents"),
    **{name: name for name in ("labels", "similarity")},
    **dict.fromkeys(("spectrum", "subsets", "context"), "spectrum"),
}
GROWING = {"peak_bytes": "memory", "peak_device_bytes": "GPU memory", "disk_bytes": "disk", "seconds": "time"}


@dataclass(frozen=True)
class Cost:
    """The peaks and the time of one stage, or of all, beside the plan's."""

    peak_bytes: int
    peak_device_bytes: int
    seconds: float
    planned_peak_bytes: int
    planned_peak_device_bytes: int
    planned_seconds: float

    @staticmethod
    def together(parts: Sequence["Cost"]) -> "Cost":
        """Return the cost of stages that run one after another."""
        columns = {name: [getattr(part, name) for part in parts] for name in vars(parts[0])}
        return Cost(**{name: (sum if "seconds" in name else max)(values) for name, values in columns.items()})


@dataclass(frozen=True)
class Row(Cost):
    """One size. Its seconds are those of the stages, without the start of the process and the check of the inputs."""

    n: int
    solver: str
    similarity: str
    disk_bytes: int
    planned_disk_bytes: int
    dense_bytes: int  # 8 N^2, which the similarity matrix would take in float64
    stages: dict[str, Cost]

    @classmethod
    def of(cls, run: dict[str, Any], plan: dict[str, Any]) -> "Row":
        """Put together what `steps.measure_run` and `steps.survey` found."""
        parts = defaultdict(list)
        for name, seconds in run["seconds"].items():
            peak, planned = (run[key].get(name, (0, 0)) for key in ("peaks", "planned_peaks"))
            cost = Cost(peak[0], peak[1], seconds, planned[0], planned[1], plan["seconds"].get(name, 0.0))
            parts[_SHOWN_AS.get(name, "inputs")].append(cost)
        stages = {name: Cost.together(costs) for name, costs in parts.items()}
        return cls(
            **vars(Cost.together(list(stages.values()))),
            **{key: run[key] for key in ("n", "solver", "similarity", "disk_bytes")},
            planned_disk_bytes=plan["disk_bytes"],
            dense_bytes=8 * run["n"] ** 2,
            stages=stages,
        )


@dataclass(frozen=True)
class Agreement:
    """How the smallest size by one route on a GPU compares with the same on the CPU."""

    kernels: str
    similarity: str
    passed: bool
    bits_apart: float | None = None
    labels_differing: float | None = None
    error: str | None = None


def _beside_plan(cost: Cost, name: str) -> str | None:
    """Write a figure with the plan's in brackets, or nothing where both are 0."""
    measured, planned = getattr(cost, name), getattr(cost, f"planned_{name}")
    return f"{_written(name, measured)} ({_written(name, planned)})" if measured or planned else None


def _written(name: str, value: float) -> str:
    return duration(value) if name == "seconds" else human_bytes(int(value))


@dataclass(frozen=True, eq=False)
class Benchmark(Tabular):
    """The memory, disk and time of a job at several sizes. It holds no path, no data and no capacity.

    Attributes:
        rows: For each size, its `n`, `peak_bytes`, `peak_device_bytes`, `disk_bytes`, `seconds` and `dense_bytes`.
            Each but the first and the last has a `planned_` twin, and `stages` has the peaks and the seconds by stage.
        whole_plan: The plan's figures for the whole data set.
        seconds_by_workers: The time of the largest size, for each number of workers that was asked for.
        machine: The processor, the GPUs, the budget, the versions and the model's sizes.
        agreement: On a GPU, how each route compares with the CPU at the smallest size.
        kernels: On a GPU, the seconds of each kernel beside those of its ceiling.
    """

    rows: tuple[Row, ...]
    whole_plan: dict[str, Any]
    seconds_by_workers: dict[int, float]
    machine: dict[str, Any]
    agreement: tuple[Agreement, ...] = ()
    kernels: tuple[dict[str, Any], ...] = ()

    @property
    def passed(self) -> bool:
        """Whether every route on the GPU agreed with the CPU."""
        return all(entry.passed for entry in self.agreement)

    @property
    def growth(self) -> dict[str, float]:
        """For each figure, the power of N that fits it best over the sizes. It is empty for a single size."""
        sizes, found = np.log([row.n for row in self.rows]), {}
        for name in GROWING:
            values = [getattr(row, name) for row in self.rows]
            if len(values) > 1 and min(values) > 0:
                found[name] = float(np.polyfit(sizes, np.log(values), 1)[0])
        return found

    @property
    def projection(self) -> dict[str, float]:
        """The figures for the whole data set: the plan's, corrected by how far it was off at the largest size.

        A fitted power would not do, since the budget bounds the memory, and the time is a sum of several powers. The
        plan's error in memory is mostly a constant, and those in disk and time are factors.
        """
        last, whole = self.rows[-1], self.whole_plan
        found = {"n": whole["n"], "dense_bytes": 8 * whole["n"] ** 2}
        for name in ("peak_bytes", "peak_device_bytes"):
            found[name] = getattr(last, name) + max(0, whole[name] - getattr(last, f"planned_{name}"))
        found["disk_bytes"] = round(whole["disk_bytes"] * last.disk_bytes / last.planned_disk_bytes)
        found["seconds"] = sum(whole["seconds"].values()) * last.seconds / last.planned_seconds
        return found

    @property
    def speed_up(self) -> dict[int, float]:
        """For each number of workers, how many times as fast the largest size was as with the fewest."""
        times = self.seconds_by_workers
        return {count: times[min(times)] / seconds for count, seconds in times.items()} if len(times) > 1 else {}

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        workers = [
            {"workers": count, "seconds": self.seconds_by_workers[count], "speed_up": factor}
            for count, factor in self.speed_up.items()
        ]
        return {
            "machine": self.machine,
            "rows": [asdict(row) for row in self.rows],
            "growth": self.growth,
            "projection": self.projection,
            "workers": workers,
            "agreement": [asdict(entry) for entry in self.agreement],
            "kernels": list(self.kernels),
            "passed": self.passed,
        }

    def tables(self) -> list[Table]:
        """Return the rows as plain numbers."""
        names = ["n", "dense_bytes", *(prefix + name for name in GROWING for prefix in ("", "planned_"))]
        return [Table("sizes", names, [[getattr(row, name) for name in names] for row in self.rows])]

    def _shown(self) -> list[Table | str]:
        machine = self.machine
        where = ", ".join(map(str, machine["gpus"])) or machine["processor"]
        budget = f"{machine['workers']} {machine['device']} worker(s) on {where}, and {human_bytes(machine['memory'])}."
        shown: list[Table | str] = [f"{budget} The plan's figures are in brackets.", self._by_size(), self._by_stage()]
        if self.speed_up:
            rows = [(k, duration(self.seconds_by_workers[k]), factor) for k, factor in self.speed_up.items()]
            shown.append(Table("workers", ("workers", f"time at N = {self.rows[-1].n:,}", "speed-up"), rows, ".2f"))
        if self.agreement:
            header = "kernels", "similarity", "against the CPU", "bits apart", "labels differing", "error"
            checks = [
                (a.kernels, a.similarity, "ok" if a.passed else "FAILED", a.bits_apart, a.labels_differing, a.error)
                for a in self.agreement
            ]
            shown.append(Table("agreement", header, checks, ".2g"))
        if self.kernels:
            titles = "kernels", "kernel", "seconds", "ceiling's seconds", "share of ceiling"
            shown.append(Table("kernels", titles, [list(entry.values()) for entry in self.kernels], ".3g"))
        return shown

    def _by_size(self) -> Table:
        rows = [
            [f"{row.n:,}", *(_beside_plan(row, name) for name in GROWING), human_bytes(row.dense_bytes)]
            for row in self.rows
        ]
        if growth := self.growth:
            rows.append(["grows as", *(f"N^{growth[name]:.2f}" if name in growth else None for name in GROWING), "N^2"])
        whole = self.projection
        if whole["n"] > self.rows[-1].n:
            figures = (_written(name, whole[name]) if whole[name] else None for name in (*GROWING, "dense_bytes"))
            rows.append([f"{whole['n']:,}, projected", *figures])
        return Table("sizes", ("N", *GROWING.values(), "dense matrix"), rows)

    def _by_stage(self) -> Table:
        names = [name for name in GROWING if name != "disk_bytes"]
        rows = [
            [f"{row.n:,}", stage, *(_beside_plan(cost, name) for name in names)]
            for row in self.rows
            for stage, cost in row.stages.items()
        ]
        return Table("stages", ("N", "stage", *(GROWING[name] for name in names)), rows)
