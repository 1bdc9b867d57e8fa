"""Where tasks run. The only importer of Dask and Dask-CUDA, and it imports them only when a task is run."""

from concap_scale.cluster.pool import Installed, Pool
from concap_scale.cluster.resources import Topology, memory_limit
from concap_scale.settings import Resources

__all__ = ["Installed", "Pool", "Resources", "Topology", "memory_limit"]
