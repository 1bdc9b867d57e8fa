"""Opening, resuming and repairing a run, carrying out its stages, and reading its result."""
