"""Three two-class problems in the unit square. The paper draws its own but gives no formula."""

import numpy as np

SPIRAL_TURNS = 1.25
MARGIN = 0.05  # No point of XOR or LIN is nearer than this to the boundary.


def toy(name: str, n_points: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw (N, 2) float32 points and their classes, which alternate."""
    rng, classes = np.random.default_rng(seed), np.arange(n_points) % 2
    sign = 2 * classes - 1
    if name == "spiral":
        along = np.empty(n_points)
        along[0::2], along[1::2] = (_spread(rng, len(along[start::2])) for start in (0, 1))
        angle, radius = 2 * np.pi * SPIRAL_TURNS * along, sign * (0.08 + 0.42 * along)
        x, y = radius * np.cos(angle), radius * np.sin(angle)
    elif name == "xor":
        side = rng.choice([-1, 1], n_points)
        x, y = rng.uniform(MARGIN, 0.5, (2, n_points)) * [side, side * sign]
    else:
        across, along = sign * rng.uniform(MARGIN, 0.3, n_points), rng.uniform(-0.4, 0.4, n_points)
        x, y = (along + across) / np.sqrt(2), (along - across) / np.sqrt(2)
    return (np.column_stack([x, y]) + 0.5).astype(np.float32), classes


def _spread(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw one number from each of `count` equal parts of (0, 1), so that an arm has no gaps."""
    return (rng.permutation(count) + rng.random(count)) / count
