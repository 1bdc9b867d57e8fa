"""The conceptual capacity of a neural network, measured on its whole training set."""

import importlib
from typing import TYPE_CHECKING

from concap_scale.errors import ConcapError, ConcapWarning, Doubt, InputError
from concap_scale.progress import Progress

__all__ = [
    "ClassCapacity",
    "ConcapError",
    "ConcapWarning",
    "Doubt",
    "Estimate",
    "InputError",
    "Progress",
    "Result",
    "Run",
    "Spectrum",
    "StageStatus",
    "Tracker",
    "analysis",
    "bench",
    "capacity",
    "divergence",
    "entropy",
    "open_run",
    "resume",
]

# These are imported on first use, so that `concap --help` and a worker's start-up stay quick.
_HOMES = {
    **dict.fromkeys(("capacity", "entropy", "open_run", "resume"), "api"),
    **dict.fromkeys(("ClassCapacity", "Result"), "runs.result"),
    **dict.fromkeys(("Run", "StageStatus"), "runs.run"),
    **dict.fromkeys(("Estimate", "Spectrum"), "spectrum"),
    **dict.fromkeys(("Tracker", "divergence"), "analysis"),
    "bench": "benchmark",
}

if TYPE_CHECKING:
    from concap_scale import analysis
    from concap_scale.analysis import Tracker, divergence
    from concap_scale.api import capacity, entropy, open_run, resume
    from concap_scale.benchmark import bench
    from concap_scale.runs.result import ClassCapacity, Result
    from concap_scale.runs.run import Run, StageStatus
    from concap_scale.spectrum import Estimate, Spectrum

    __version__: str
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("concap-scale")
        if name == "analysis":
            return importlib.import_module(f"{__name__}.analysis")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
