"""Where tasks run. The only importer of Dask and Dask-CUDA, and it imports them only when a task is run."""

from concap_scale.cluster.pool import Installed, Pool
from concap_scale.cluster.resources import Resources, Topology, memory_limit

__all__ = ["Installed", "Pool", "Resources", "Topology", "memory_limit"]
