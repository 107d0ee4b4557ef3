"""Least squares that forgets old samples and keeps its coefficients at or above zero."""

from collections.abc import Sequence
from math import sqrt
from operator import mul

_JITTER = 1e-9


class Moments:
    """The normal equations of the recent samples, each row ending in its right-hand side."""

    def __init__(self, size: int, memory: int) -> None:
        self._rows = [[0.0] * (size + 1) for _ in range(size)]
        self._keep = 1 - 1 / memory
        # Folded in together when next needed, which is several times cheaper.
        self._new: list[tuple[float, ...]] = []

    def add(self, features: Sequence[float], value: float, weight: float) -> None:
        self._new.append((*features, value, weight))

    def rows(self) -> list[list[float]]:
        if self._new:
            *columns, weights = zip(*self._new, strict=True)
            keep = self._keep ** len(weights)
            for row, column in zip(self._rows, columns, strict=False):
                weighted = list(map(mul, column, weights))
                row[:] = [
                    keep * old + sum(map(mul, weighted, other))
                    for old, other in zip(row, columns, strict=True)
                ]
            self._new.clear()
        return self._rows


def fit(sources: Sequence[Moments], ridge: Sequence[float]) -> list[float]:
    """`ridge` is the penalty on each coefficient's square."""
    rows: list[list[float]] = [
        list(map(sum, zip(*parts, strict=True)))
        for parts in zip(*(source.rows() for source in sources), strict=True)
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
