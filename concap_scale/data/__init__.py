"""Files, arrays and loaders, all read a block of rows at a time. `points.open_points` is the way in."""
