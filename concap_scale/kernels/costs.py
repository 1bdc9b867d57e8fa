"""What a backend tells the planner about itself."""

from collections.abc import Callable
from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True)
class Costs:
    """The limits on a backend's blocks, the host memory that it takes, and the speed assumed until it is measured."""

    chunk_bytes: int  # the most in one stored chunk of points or concepts
    activation_bytes: int  # the most that one call of the model should hold
    model_rows: int  # the most points in one call of the model
    batch_rows: int  # the most concepts that are labelled together
    tile_rows: int
    trial_rows: int  # the side of the blocks that calibration times

    # Seconds on one worker.
    flop: float  # of labelling
    model_flop: float
    tiled: float  # per entry of the whole matrix and pass
    codec: float  # per byte of labels read or written
    count: Callable[[int], float]  # per pair of concepts and point, given the number of classes
    implicit: Callable[[int, int], float]  # per label and pass, given the numbers of concepts and classes

    start_seconds: float = 0.0
    process_bytes: int = 0  # of host memory, for a context and its libraries
    device_cache_bytes: int = 0  # assumed of a device whose memory is not given; 0 if blocks are cached on the host
    labelling_bytes: Callable[[int, int], int] = lambda n_points, n_outputs: 0  # of one task's scratch
    table_bytes: Callable[[int, int], int] = lambda n_concepts, n_classes: 0  # of one implicit product's scratch
    labels_per_code: Callable[[int], int] = lambda n_classes: 1  # in a packed stripe
    labels_with_torch: bool = False  # whether labelling imports torch, even for a run with no model


# The threads of a process share the weights of a larger model. A smaller one is copied for each thread, so that a
# `forward` that writes to its weights, as some quantised networks do, is measured as it is.
LARGE_MODEL_BYTES = 100_000_000
