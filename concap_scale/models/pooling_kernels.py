"""The loops of `pooling`, which are kept apart so that Numba loads only for a model that needs them.

Indices are unsigned, which spares Numba a check for negative ones and lets it vectorise.
"""

from functools import partial

import numpy as np

from concap_scale.numba_cache import kernel

LANES = 32  # One step of a vectorised loop. Filters are padded to a multiple of it, so that none runs in scalars.


@kernel
def list_units(winners: np.ndarray, passes: np.ndarray, n_positions: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort each sample's pooled units that pass a gradient by the position of the convolution that won their window.

    `winners` and `passes` are (B, windows, channels). Position p of sample b owns the entries `starts[b, p]` up to
    `starts[b, p + 1]` of `units`, which index the flattened windows and channels, and of `channels`.
    """
    n_rows, n_windows, n_channels = winners.shape
    starts = np.zeros((n_rows, n_positions + 2), np.uint32)
    units = np.empty((n_rows, n_windows * n_channels), np.uint32)
    channels = np.empty_like(units)
    for row in range(n_rows):
        ends = starts[row, 1:]
        for window in range(n_windows):
            for channel in range(n_channels):
                ends[np.uint64(winners[row, window, channel] + 1)] += passes[row, window, channel]
        for position in range(n_positions):
            ends[position + 1] += ends[position]
        for window in range(n_windows):
            for channel in range(n_channels):
                if passes[row, window, channel]:
                    winner = np.uint64(winners[row, window, channel])
                    units[row, ends[winner]], channels[row, ends[winner]] = window * n_channels + channel, channel
                    ends[winner] += 1
    return starts, units, channels


@partial(kernel, fastmath={"contract"})
def add_filters(
    gradient: np.ndarray,
    starts: np.ndarray,
    units: np.ndarray,
    channels: np.ndarray,
    filters: np.ndarray,
    corners: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each listed unit's filter, times its gradient, to the patch of `out` that its position has seen.

    `out` is (B, padded input) with the channels last. Entry k of line j of a filter at position p belongs at
    `corners[p] + offsets[j, k]`, and the offsets of one line are consecutive.
    """
    size, width, scattered = np.uint64(filters.shape[1]), np.uint64(offsets.shape[1]), offsets.ravel()
    patch = np.empty(size, np.float32)
    for row in range(len(out)):
        for position in range(len(corners)):
            first, end = np.int64(starts[row, position]), np.int64(starts[row, position + 1])
            if first == end:
                continue
            for k in range(size):
                patch[k] = 0
            # Two filters at a time halve the loads and stores of the patch. An odd one out is paired with a zero.
            for entry in range(first, end, 2):
                one, other = np.uint64(entry), np.uint64(entry + 1 if entry + 1 < end else entry)
                a, b = gradient[row, units[row, one]], gradient[row, units[row, other]] * np.float32(other > one)
                of_a, of_b = channels[row, one], channels[row, other]
                for k in range(size):
                    patch[k] += a * filters[of_a, k] + b * filters[of_b, k]
            corner = corners[position]
            if width < LANES:
                for j in range(len(scattered)):
                    out[row, corner + scattered[j]] += patch[j]
                continue
            for line in range(len(offsets)):
                to, source = corner + offsets[line, 0], np.uint64(line) * width
                for k in range(width):
                    out[row, to + k] += patch[source + k]
