"""Least squares that forgets old samples and keeps its coefficients at or above zero."""

from collections.abc import Sequence
from math import sqrt

_JITTER = 1e-9


class Moments:
    """The normal equations of the recent samples, each row ending in its right-hand side."""

    def __init__(self, size: int, memory: int) -> None:
        self.rows = [[0.0] * (size + 1) for _ in range(size)]
        self._keep = 1 - 1 / memory

    def add(self, features: Sequence[float], value: float, weight: float) -> None:
        keep, sample = self._keep, (*features, value)
        self.rows = [
            [keep * old + factor * x for old, x in zip(row, sample, strict=True)]
            for row, factor in zip(self.rows, [weight * x for x in features], strict=True)
        ]


def fit(sources: Sequence[Moments], ridge: Sequence[float]) -> list[float]:
    """`ridge` is the penalty on each coefficient's square."""
    rows: list[list[float]] = [
        list(map(sum, zip(*parts, strict=True)))
        for parts in zip(*(source.rows for source in sources), strict=True)
    ]
    for i, penalty in enumerate(ridge):
        rows[i][i] += penalty
    active = list(range(len(rows)))
    norm = {i: sqrt(rows[i][i]) for i in active}
    while True:
        # Scaled to a unit diagonal, as the features differ by nine orders of magnitude.
        system = [
            [rows[i][j] / norm[i] / norm[j] + _JITTER * (i == j) for j in active]
            + [rows[i][-1] / norm[i]]
            for i in active
        ]
        solution = dict(zip(active, _solve(system), strict=True))
        worst = min(active, key=solution.__getitem__, default=None)
        if worst is None or solution[worst] >= 0:
            return [solution[i] / norm[i] if i in solution else 0.0 for i in range(len(rows))]
        active.remove(worst)


def _solve(system: list[list[float]]) -> list[float]:
    """Gauss-Jordan elimination. A positive definite system needs no pivoting."""
    for i in range(len(system)):
        pivot = system[i] = [x / system[i][i] for x in system[i]]
        for j, row in enumerate(system):
            if j != i:
                system[j] = [x - row[i] * p for x, p in zip(row, pivot, strict=True)]
    return [row[-1] for row in system]
