"""The internal representations of tree parity and committee machines, counted and weighed by volume.

After R. Monasson and R. Zecchina, "Weight space structure and internal representations" (1995).
The figures are in `plots`.
"""

from concap_scale.weightspace.bayes import Learning, learning
from concap_scale.weightspace.finite_size import FiniteSizeMean, experiment
from concap_scale.weightspace.large_k import Law, large_k_laws
from concap_scale.weightspace.machine import Flag, Machine
from concap_scale.weightspace.perceptron import gamma_constant
from concap_scale.weightspace.random_labels import Storage, Thresholds, VolumeClass, spectrum, storage, thresholds

__all__ = [
    "FiniteSizeMean",
    "Flag",
    "Law",
    "Learning",
    "Machine",
    "Storage",
    "Thresholds",
    "VolumeClass",
    "experiment",
    "gamma_constant",
    "large_k_laws",
    "learning",
    "spectrum",
    "storage",
    "thresholds",
]
