"""Learns how long a step takes from the steps themselves."""

import math
from collections import deque
from collections.abc import Iterable
from operator import mul
from typing import NamedTuple

from .decodes import Decodes
from .regression import Moments, fit

# Accelerators read their weights in about the time of a few hundred tokens' arithmetic,
# so tokens below this count may be priced apart from those above it.
_KNEE_TOKENS = 256
_USUAL_DOUBLING_DEPTH = 2.0**15
_DOUBLING_DEPTHS = (2.0**11, 2.0**20)
# For each feature, an amount that would be costly if it filled a step. A coefficient far
# beyond that needs many samples, or one pause could price a size out of ever being retried.
_FILLS_A_STEP = (1, 1, 256, 256, 2e6, 1e5)
_DOUBT = 0.01
_MEMORY_STEPS = 200
_REFIT_EVERY = 32
_RECENT_STEPS = 5


class Work(NamedTuple):
    tokens: int
    # Cached tokens that the decodes read, and query-key pairs that the chunks compute.
    context: int
    pairs: float = 0.0
    prefill_tokens: int = 0

    @staticmethod
    def of(decodes: Decodes, chunks: Iterable[tuple[int, int]] = ()) -> "Work":
        work = Work(decodes.tokens, decodes.context)
        for start, tokens in chunks:
            work = work.with_chunk(start, tokens)
        return work

    def with_chunk(self, start: int, tokens: int) -> "Work":
        pairs = self.pairs + tokens * (start + tokens / 2)
        return Work(self.tokens + tokens, self.context, pairs, self.prefill_tokens + tokens)

    def features(self) -> tuple[float, ...]:
        tokens = self.tokens
        above_knee = max(0, tokens - _KNEE_TOKENS)
        return (1, self.prefill_tokens > 0, tokens, above_knee, self.pairs, self.context)


class StepTimeModel:
    def __init__(self, typical_seconds: float) -> None:
        self.largest_prefill = 0
        self.samples = 0
        self._floor = typical_seconds / 2
        size = len(_FILLS_A_STEP)
        self._ridge = [_DOUBT * (amount / typical_seconds) ** 2 for amount in _FILLS_A_STEP]
        # Apart, so that a long run of decodes does not wash out what prefills cost.
        self._decode_steps = Moments(size, _MEMORY_STEPS)
        self._prefill_steps = Moments(size, _MEMORY_STEPS)
        self._coefficients = [0.0] * size
        self._recent: deque[tuple[tuple[float, ...], float]] = deque(maxlen=_RECENT_STEPS)
        self._ratios: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._correction = 1.0
        # How deep in a prompt attention doubles what a token costs.
        self._doubling_depth = _USUAL_DOUBLING_DEPTH

    def predict(self, work: Work) -> float:
        return self._correction * self._fitted(work.features())

    def work(self, start: int, tokens: int) -> float:
        """The cost of a stretch of prompt, in tokens at a prompt's start."""
        return tokens * (1 + (start + tokens / 2) / self._doubling_depth)

    def most_tokens(self, work: Work, start: int, seconds: float) -> float:
        """The largest chunk from `start` that can join `work` in a step of that length."""
        fixed, with_prefill, per_token, above_knee, per_pair, per_cached = self._coefficients
        spare = seconds / self._correction - fixed - with_prefill
        spare -= per_token * work.tokens + per_pair * work.pairs + per_cached * work.context
        slope = per_token + per_pair * start
        # The time is the larger of two parabolas, so the answer is the smaller of their roots.
        past_knee = spare - above_knee * (work.tokens - _KNEE_TOKENS)
        return min(_root(per_pair, slope, spare), _root(per_pair, slope + above_knee, past_knee))

    def learn(self, work: Work, seconds: float) -> float:
        """Returns the time that the model would have predicted."""
        features = work.features()
        fitted = self._fitted(features)
        predicted = self._correction * fitted
        # Errors count relative to the time taken, so a compile pause has next to no weight.
        weight = max(seconds, self._floor) ** -2
        moments = self._prefill_steps if work.prefill_tokens else self._decode_steps
        moments.add(features, seconds, weight)
        self.samples += 1
        if work.prefill_tokens and max(seconds, predicted) >= self._floor:
            self._recent.append((features, seconds))
            self._ratios.append(seconds / fitted)
        is_new = work.prefill_tokens > self.largest_prefill or self.samples < _REFIT_EVERY
        self.largest_prefill = max(self.largest_prefill, work.prefill_tokens)
        if is_new or self.samples % _REFIT_EVERY == 0:
            self._refit()
        if len(self._ratios) == _RECENT_STEPS:
            # Follows a change of pace within a few steps, long before the fit does.
            self._correction = max(sorted(self._ratios)[_RECENT_STEPS // 2], 1e-3)
        return predicted

    def _refit(self) -> None:
        self._coefficients = fit((self._decode_steps, self._prefill_steps), self._ridge)
        self._ratios.clear()
        self._ratios.extend(took / self._fitted(features) for features, took in self._recent)
        _, _, per_token, above_knee, per_pair, _ = self._coefficients
        if per_pair and self.samples >= _REFIT_EVERY:
            low, high = _DOUBLING_DEPTHS
            self._doubling_depth = min(max((per_token + above_knee) / per_pair, low), high)

    def _fitted(self, features: tuple[float, ...]) -> float:
        return max(float(sum(map(mul, self._coefficients, features))), 1e-9)


def _root(curve: float, slope: float, spare: float) -> float:
    """The n at which curve * n * n / 2 + slope * n reaches `spare`."""
    if spare <= 0:
        return 0.0
    denominator = slope + math.sqrt(slope * slope + 2 * curve * spare)
    return 2 * spare / denominator if denominator else math.inf
