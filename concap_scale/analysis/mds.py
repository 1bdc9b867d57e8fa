"""Metric multidimensional scaling, made repeatable."""

import numpy as np
from scipy.spatial.distance import pdist, squareform


def embed(distances: np.ndarray) -> np.ndarray:
    """(R, 2) points: the classical solution, refined by SMACOF, with its longer axis horizontal."""
    from sklearn.manifold import smacof

    scale = distances.max()
    if scale == 0:
        return np.zeros((len(distances), 2))
    unit, centring = distances / scale, np.eye(len(distances)) - 1 / len(distances)
    values, vectors = np.linalg.eigh(-centring @ unit**2 @ centring / 2)
    points = vectors[:, :-3:-1] * np.sqrt(np.maximum(values[:-3:-1], 0))
    if stress(unit, points) > 1e-6:
        points, _ = smacof(unit, init=points, n_init=1, max_iter=1000, eps=1e-10, normalized_stress=False)
    points = points - points.mean(axis=0)
    points = points @ np.linalg.svd(points, full_matrices=False)[2].T
    return np.where(points[0] > 0, -scale, scale) * points + 0.0


def stress(distances: np.ndarray, points: np.ndarray) -> float:
    wanted = squareform(distances, checks=False)
    return float(np.linalg.norm(pdist(points) - wanted) / np.linalg.norm(wanted)) if wanted.any() else 0.0
