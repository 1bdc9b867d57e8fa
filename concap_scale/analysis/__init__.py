"""What to do with several runs, or with one run again. An analysis only reads the runs that it is given.

Figures are in `analysis.plots`, which imports Matplotlib when it is first used.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from concap_scale.analysis.comparison import Comparison, compare, divergence
from concap_scale.analysis.groups import Difference, Spread
from concap_scale.analysis.history import History, open_history
from concap_scale.analysis.patterns import Patterns, activation_patterns
from concap_scale.analysis.profiles import LayerProfile, layers
from concap_scale.analysis.ranking import Against, RankedMeasure
from concap_scale.analysis.reporting import report
from concap_scale.analysis.scores import ExampleScores, examples
from concap_scale.analysis.studies import Study, study
from concap_scale.analysis.sweeps import Sweep, sweep
from concap_scale.analysis.taus import RankCorrelation
from concap_scale.analysis.tracking import Tracker, track

__all__ = [
    "Against",
    "Comparison",
    "Difference",
    "ExampleScores",
    "History",
    "LayerProfile",
    "Patterns",
    "RankCorrelation",
    "RankedMeasure",
    "Spread",
    "Study",
    "Sweep",
    "Tracker",
    "activation_patterns",
    "compare",
    "divergence",
    "examples",
    "layers",
    "open_history",
    "report",
    "study",
    "sweep",
    "track",
]

if TYPE_CHECKING:
    from concap_scale.analysis import plots as plots
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "plots":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.plots")
