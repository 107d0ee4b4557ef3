"""Least squares for a function that is slow, and jumps where the scheduler decides otherwise.

Tiny differences would see only the jumps, and a solver's hundreds of calls would take hours. So
each round takes wide differences once, and then reuses them for a few steps.
"""

from collections.abc import Callable
from typing import TypeAlias

from patcher.extras import needs_analysis_extra

with needs_analysis_extra("fitting a cost model"):
    import numpy as np
    from numpy.typing import NDArray
    from scipy.optimize import least_squares

Vector: TypeAlias = NDArray[np.float64]

# Residuals are logarithms of ratios. Above this, one counts by its size and not by its square.
OUTLIER = 0.05
_DIFFERENCE = 0.2
_STEPS = 4


def most_calls(unknowns: int, rounds: int) -> int:
    return 1 + rounds * (unknowns + _STEPS)


def search(residuals: Callable[[Vector], Vector], pull: Vector, rounds: int) -> Vector:
    """Starts at zero. `pull` draws each unknown back there, to settle those the data leave open."""

    def loss(point: Vector, errors: Vector) -> float:
        return float(np.hypot(np.concatenate([errors, pull * point]), OUTLIER).sum())

    best = np.zeros(len(pull))
    errors = residuals(best)
    for number in range(rounds):
        # Alternate sides, so that a round that found nothing is not repeated.
        width, radius = _DIFFERENCE * (-0.8) ** number, 1.0
        slopes = np.column_stack(
            [(residuals(best + width * unit) - errors) / width for unit in np.eye(len(pull))]
        )
        for _ in range(_STEPS):
            step = _best_linear_step(errors, slopes, best, pull, radius)
            if abs(step).max() < 1e-3:
                break
            found = residuals(best + step)
            slopes += np.outer(found - errors - slopes @ step, step) / (step @ step)  # Broyden
            if loss(best + step, found) < loss(best, errors):
                best, errors = best + step, found
            else:
                radius = abs(step).max() / 3
    return best


def _best_linear_step(
    errors: Vector, slopes: Vector, point: Vector, pull: Vector, radius: float
) -> Vector:
    step: Vector = least_squares(
        lambda step: np.concatenate([errors + slopes @ step, pull * (point + step)]),
        np.zeros(len(point)),
        jac=lambda _: np.vstack([slopes, np.diag(pull)]),
        bounds=(-radius, radius),
        loss="soft_l1",
        f_scale=OUTLIER,
    ).x
    return step
