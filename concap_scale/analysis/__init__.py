"""What to do with several runs, or with one run again. An analysis only reads the runs that it is given.

Figures are in `analysis.plots`, which imports Matplotlib, and tables in `analysis.tables`.
"""

from concap_scale.analysis.comparison import Comparison, Spread, compare, divergence
from concap_scale.analysis.history import History, open_history
from concap_scale.analysis.patterns import Patterns, activation_patterns
from concap_scale.analysis.reports import report
from concap_scale.analysis.sweeps import Sweep, sweep
from concap_scale.analysis.tracking import Tracker, track

__all__ = [
    "Comparison",
    "History",
    "Patterns",
    "Spread",
    "Sweep",
    "Tracker",
    "activation_patterns",
    "compare",
    "divergence",
    "open_history",
    "report",
    "sweep",
    "track",
]
