"""Least squares with no coefficient below zero, by Lawson and Hanson's active-set method."""

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# On the scaled problem. It also keeps the matrix from being singular.
_TOLERANCE = 1e-9


def fit(gram: Vector, moments: Vector, guess: Vector) -> Vector:
    """Solves the normal equations. From the last answer as `guess`, one round is usual."""
    # Scaled to a unit diagonal, as the features differ by nine orders of magnitude.
    scale = np.sqrt(np.diag(gram))
    gram = gram / np.outer(scale, scale) + _TOLERANCE * np.eye(len(scale))
    moments, solution = moments / scale, guess * scale
    free = solution > 0
    for _ in range(4 * len(scale)):
        best = np.zeros(len(scale))
        best[free] = np.linalg.solve(gram[free][:, free], moments[free])
        if (negative := best < 0).any():
            # Go as far towards it as zero allows, and fix the coefficient that got there.
            reach = np.full(len(scale), np.inf)
            reach[negative] = solution[negative] / (solution - best)[negative]
            solution = np.maximum(solution + reach.min() * (best - solution), 0)
            free[reach.argmin()] = False
            continue
        solution = best
        gain = np.where(free, 0, moments - gram @ solution)
        if gain.max() <= _TOLERANCE:
            break
        free[gain.argmax()] = True
    return np.asarray(solution / scale)
