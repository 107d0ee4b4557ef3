"""Learns how long a step takes from the steps themselves."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from operator import mul
from statistics import median
from typing import NamedTuple

import numpy as np

from ..vllm_view.decodes import Decodes
from .regression import Vector, fit

# Tokens are nearly free until their arithmetic outlasts reading the weights or launching the
# kernels. Where that happens is unknown, so the price of a token may rise at each of these.
_KNEES = (0, 128, 256, 512, 1024, 2048, 4096, 8192)
# For each of `Work.terms` and each knee, an amount that would be costly if it filled a step.
# A coefficient far beyond that needs many samples, or one pause could price a size out of ever
# being retried. The knee at 256 is doubted least: accelerators usually have it there.
_FILLS_A_STEP = np.array([1, 1, 16, 2e6, 1e5, 1e5, 1024, 512, 512, 128, *_KNEES[3:]])
_DOUBT = 0.01
_USUAL_DOUBLING_DEPTH = 2.0**15
_DOUBLING_DEPTHS = (2.0**11, 2.0**20)
# Each power of two of prefill tokens keeps its own samples, so that a long run of one size
# does not wash out what the others cost.
_SIZES, _SAMPLES_PER_SIZE = 16, 64
# A sample's weight halves over this many steps with a prefill, down to a floor.
_HALF_LIFE, _LEAST_WEIGHT = 16, 0.03
_REFIT_EVERY = 32
_RECENT_STEPS = 5
# Times within this factor of each other count as the same pace.
_STEADY = 1.1


class Work(NamedTuple):
    decodes: Decodes
    prefill_tokens: int = 0
    chunks: int = 0
    # The query-key pairs that the chunks compute.
    pairs: float = 0.0
    encoder_tokens: int = 0

    @staticmethod
    def of(decodes: Decodes, chunks: Iterable[tuple[int, int]], encoder_tokens: int = 0) -> "Work":
        work = Work(decodes, encoder_tokens=encoder_tokens)
        for start, tokens in chunks:
            work = work.with_chunk(start, tokens)
        return work

    @property
    def tokens(self) -> int:
        return self.decodes.tokens + self.prefill_tokens

    def with_chunk(self, start: int, tokens: int, encoder_tokens: int = 0) -> "Work":
        return Work(
            self.decodes,
            self.prefill_tokens + tokens,
            self.chunks + 1,
            self.pairs + tokens * (start + tokens / 2),
            self.encoder_tokens + encoder_tokens,
        )

    def terms(self) -> tuple[float, ...]:
        """What a step pays for besides its tokens."""
        decodes, mixed = self.decodes, self.chunks > 0
        # Beside a prefill, some kernels no longer split a decode's context among cores.
        longest = mixed * decodes.longest
        return (1, mixed, self.chunks, self.pairs, decodes.context, longest, self.encoder_tokens)

    def features(self) -> list[float]:
        tokens = self.tokens
        return [*self.terms(), *[tokens - knee if tokens > knee else 0 for knee in _KNEES]]


def work_of(start: int, tokens: int, doubling_depth: float) -> float:
    """The cost of a stretch of prompt, in tokens at a prompt's start."""
    return tokens * (1 + (start + tokens / 2) / doubling_depth)


class StepTimeModel:
    def __init__(self, typical_seconds: float) -> None:
        self.largest_prefill = 0
        self._typical = typical_seconds
        self._ridge = np.diag(_DOUBT * (_FILLS_A_STEP / typical_seconds) ** 2)
        # A row is a sample's features and then its time, over its weight's root.
        self._rows = np.zeros((_SIZES, _SAMPLES_PER_SIZE, len(_FILLS_A_STEP) + 1))
        self._counts = [0] * _SIZES
        self._samples = self._prefill_samples = 0
        self._taken_at = np.zeros((_SIZES, _SAMPLES_PER_SIZE))
        self._recent: deque[tuple[Sequence[Work], float]] = deque(maxlen=_RECENT_STEPS)
        self._ratios: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._correction = 1.0
        # How deep in a prompt attention doubles what a token costs.
        self.doubling_depth = _USUAL_DOUBLING_DEPTH
        self._adopt(np.zeros(len(_FILLS_A_STEP)))

    def work(self, start: int, tokens: int) -> float:
        return work_of(start, tokens, self.doubling_depth)

    @property
    def seconds_per_work(self) -> float:
        """In the largest steps that have been timed. Zero until there is one."""
        return self._correction * self._lines[-1][1]

    def predict(self, work: Work) -> float:
        return self._correction * self._fitted(work)

    def overhead(self, work: Work) -> float:
        """What of the step's time would be saved if its work joined another, large step."""
        fixed, per_prefill_step, per_chunk, _, _, per_longest, _ = self._prices
        tokens, last_slope = work.tokens, self._lines[-1][1]
        fixed += max([base + (slope - last_slope) * tokens for base, slope in self._lines])
        if work.chunks:
            fixed += per_prefill_step + per_chunk + per_longest * work.decodes.longest
        return self._correction * max(fixed, 0.0)

    def prefill_seconds(self, work: Work) -> float:
        """What of the step's time its prompts need, however they are split."""
        _, _, _, per_pair, _, _, per_encoded = self._prices
        seconds = self._lines[-1][1] * work.prefill_tokens + per_pair * work.pairs
        return self._correction * (seconds + per_encoded * work.encoder_tokens)

    def most_tokens(self, work: Work, start: int, seconds: float, encoder_tokens: int = 0) -> float:
        """The largest chunk from `start` that can join `work` in a step of that length."""
        spare = seconds / self._correction
        spare -= self._besides_tokens(work.with_chunk(start, 0, encoder_tokens))
        per_pair, tokens = self._prices[3], work.tokens
        # The time is the largest of some parabolas, so the answer is the least of their roots.
        return min(
            [
                _root(per_pair, slope + per_pair * start, spare - base - slope * tokens)
                for base, slope in self._lines
            ]
        )

    def learn(self, steps: Sequence[Work], seconds: float) -> float:
        """Takes the time of these steps together. Returns what the model would have predicted."""
        fitted = sum(map(self._fitted, steps))
        predicted = self._correction * fitted
        prefill_tokens = max([work.prefill_tokens for work in steps])
        size = min(prefill_tokens.bit_length(), _SIZES - 1)
        row = [*map(sum, zip(*map(Work.features, steps), strict=True)), seconds]
        # Errors count relative to the time taken, so a compile pause has next to no weight.
        scale = max(seconds, self._typical / 2)
        place = size, self._counts[size] % _SAMPLES_PER_SIZE
        self._rows[place] = [x / scale for x in row]
        self._prefill_samples += prefill_tokens > 0
        self._taken_at[place] = self._prefill_samples
        self._counts[size] += 1
        self._samples += 1
        self.largest_prefill = max(self.largest_prefill, prefill_tokens)
        if prefill_tokens and max(seconds, predicted) >= self._typical / 2:
            self._recent.append((steps, seconds))
            self._ratios.append(seconds / fitted)
            self._follow_change_of_pace()
        if self._counts[size] <= _RECENT_STEPS or self._samples % _REFIT_EVERY == 0:
            self._refit()
        if len(self._ratios) == _RECENT_STEPS:
            # Follows a change of pace within a few steps, long before the fit does.
            self._correction = max(median(self._ratios), 1e-3)
        return predicted

    def _follow_change_of_pace(self) -> None:
        """Rescales older samples when all steps have become slower, or faster, alike.

        A fit through samples of two paces would put the difference down to the wrong terms.
        """
        low, high = min(self._ratios), max(self._ratios)
        if len(self._ratios) < _RECENT_STEPS or high > _STEADY * low:
            return
        if low > _STEADY**2 or high < _STEADY**-2:
            older = self._taken_at <= self._prefill_samples - _RECENT_STEPS
            self._rows[older, :-1] /= median(self._ratios)
            self._refit()

    def _refit(self) -> None:
        rows = self._rows.reshape(_SIZES * _SAMPLES_PER_SIZE, -1)
        weights = np.exp2((self._taken_at.ravel() - self._prefill_samples) / _HALF_LIFE)
        sums = (rows.T * np.maximum(weights, _LEAST_WEIGHT)) @ rows
        self._adopt(fit(sums[:-1, :-1] + self._ridge, sums[:-1, -1], self._coefficients))
        self._ratios.clear()
        self._ratios.extend(took / sum(map(self._fitted, steps)) for steps, took in self._recent)
        if (per_pair := self._prices[3]) and self._samples >= _REFIT_EVERY:
            low, high = _DOUBLING_DEPTHS
            self.doubling_depth = min(max(self._lines[-1][1] / per_pair, low), high)

    def _adopt(self, coefficients: Vector) -> None:
        self._coefficients = coefficients
        values: list[float] = coefficients.tolist()
        self._prices, rises = values[: -len(_KNEES)], values[-len(_KNEES) :]
        # The tokens' time is the highest of these lines, each a base and a slope.
        self._lines = [(0.0, rises[0])]
        for knee, rise in zip(_KNEES[1:], rises[1:], strict=True):
            if rise:
                base, slope = self._lines[-1]
                self._lines.append((base - rise * knee, slope + rise))

    def _besides_tokens(self, work: Work) -> float:
        return float(sum(map(mul, self._prices, work.terms())))

    def _fitted(self, work: Work) -> float:
        tokens = work.tokens
        for_tokens = max([base + slope * tokens for base, slope in self._lines])
        return max(self._besides_tokens(work) + for_tokens, 1e-9)


def _root(curve: float, slope: float, spare: float) -> float:
    """The n at which curve * n * n / 2 + slope * n reaches `spare`."""
    if not 0 < spare < math.inf:
        return max(0.0, spare)
    denominator = slope + math.sqrt(slope * slope + 2 * curve * spare)
    return 2 * spare / denominator if denominator else math.inf
