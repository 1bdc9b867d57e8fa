"""The conceptual capacity of a neural network, measured on its whole training set."""

import importlib
from typing import TYPE_CHECKING, Any

from concap_scale.errors import ConcapError, ConcapWarning, InputError

if TYPE_CHECKING:
    from concap_scale.analysis import Tracker, divergence
    from concap_scale.pipeline.calls import capacity, entropy, open_run, resume
    from concap_scale.pipeline.result import Result
    from concap_scale.pipeline.run import Run

__all__ = [
    "ConcapError",
    "ConcapWarning",
    "InputError",
    "Result",
    "Run",
    "Tracker",
    "capacity",
    "divergence",
    "entropy",
    "open_run",
    "resume",
]

# Imported on first use, so that `concap --help` and a worker's start-up stay quick.
_HOMES = {
    "capacity": "pipeline.calls",
    "entropy": "pipeline.calls",
    "open_run": "pipeline.calls",
    "resume": "pipeline.calls",
    "Result": "pipeline.result",
    "Run": "pipeline.run",
    "divergence": "analysis",
    "Tracker": "analysis",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("concap-scale")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
