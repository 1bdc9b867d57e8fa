"""Where tasks run. Only this package imports Dask and Dask-CUDA, and it does so only when they are needed."""

from concap_scale.cluster.node import Topology
from concap_scale.cluster.pool import Installed, Pool

__all__ = ["Installed", "Pool", "Topology"]
