"""Block sizes, memory, disk and time, and the choice of route, all decided before any work."""
