"""Getting a run onto another machine: the SLURM job, and the diagnosis of a node."""
