"""Least squares for a cost model whose predictions are quick to compute."""

from collections.abc import Callable, Mapping, Sequence

from patcher.extras import needs_analysis_extra
from patcher.lab.sim.calibration.search import OUTLIER, Vector
from patcher.lab.sim.cost import CostModel

with needs_analysis_extra("fitting a cost model"):
    import numpy as np
    from scipy.optimize import least_squares

_PULL = 0.01
# The slower of two bounds hides the other from the solver, so it starts on both sides.
_STARTS = ((1, 1, 1, 1, 1), (3, 0.5, 0.7, 3, 10))


def fit_coefficients(
    step_ms: float,
    token_us: float,
    optional: Mapping[str, float],
    ratios: Callable[[CostModel], Sequence[float] | Vector],
    most_launch_ms: float = 0.0,
) -> tuple[float, CostModel]:
    """The loss and the model that bring the ratios of modelled to measured time nearest to 1.

    The fastest decode step and prefill give the coefficients' rough sizes, to which they are
    drawn where the data leave them open. `optional` has the sizes of those drawn to zero.
    `most_launch_ms` is about the shortest step beyond the largest graph, or 0 if there was none.
    """
    required = {
        "step_overhead_ms": step_ms / 4,
        "weight_read_ms": step_ms * 3 / 4,
        "per_token_us": token_us * 0.8,
        "per_attention_pair_ns": token_us / 25,
        "per_cached_token_ns": step_ms * 10,
    }
    launch = {"launch_ms": most_launch_ms} if most_launch_ms else {}
    sizes = {**required, **optional, **launch}
    rest = np.log1p([name in required for name in sizes], dtype=float)

    def cost_at(point: Vector) -> CostModel:
        return CostModel(
            **{k: v * x for (k, v), x in zip(sizes.items(), point.tolist(), strict=True)},
            curve=None,
        )

    def residuals(point: Vector) -> Vector:
        return np.concatenate([np.log(ratios(cost_at(point))), _PULL * (np.log1p(point) - rest)])

    # A launch time that starts below every step would never show.
    starts = ([*start, *[0.1] * len(optional), *[1] * len(launch)] for start in _STARTS)
    fits = [
        least_squares(
            residuals, start, bounds=(0, np.inf), loss="soft_l1", f_scale=OUTLIER, max_nfev=60
        )
        for start in starts
    ]
    best = min(fits, key=lambda fit: fit.cost)
    return best.cost, cost_at(np.where(best.x < 1e-4, 0, best.x))
