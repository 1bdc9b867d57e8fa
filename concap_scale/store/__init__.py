"""The run on disk: one zarr v3 group. `storage/FORMAT.md` specifies it, and nothing else in the package writes it."""
