"""Learns how long a step takes from the steps themselves."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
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
_MOST_IN_FLIGHT = 64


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
        self._correction = 1.0
        # How deep in a prompt attention doubles what a token costs.
        self._doubling_depth = _USUAL_DOUBLING_DEPTH

    def predict(self, work: Work) -> float:
        return self._correction * self._fitted(work.features())

    def work(self, start: int, tokens: int) -> float:
        """The cost of a stretch of prompt, in tokens at a prompt's start."""
        return tokens * (1 + (start + tokens / 2) / self._doubling_depth)

    def learn(self, work: Work, seconds: float) -> None:
        features = work.features()
        # Errors count relative to the time taken, so a compile pause has next to no weight.
        weight = max(seconds, self._floor) ** -2
        moments = self._prefill_steps if work.prefill_tokens else self._decode_steps
        moments.add(features, seconds, weight)
        self.samples += 1
        is_new = work.prefill_tokens > self.largest_prefill or self.samples < _REFIT_EVERY
        self.largest_prefill = max(self.largest_prefill, work.prefill_tokens)
        if is_new or self.samples % _REFIT_EVERY == 0:
            self._coefficients = fit((self._decode_steps, self._prefill_steps), self._ridge)
            _, _, per_token, above_knee, per_pair, _ = self._coefficients
            if per_pair and self.samples >= _REFIT_EVERY:
                low, high = _DOUBLING_DEPTHS
                self._doubling_depth = min(max((per_token + above_knee) / per_pair, low), high)
        if work.prefill_tokens and max(seconds, self.predict(work)) >= self._floor:
            self._recent.append((features, seconds))
        self._correct()

    def _correct(self) -> None:
        """Follows a change of pace within a few steps, long before the fit does."""
        if len(self._recent) == _RECENT_STEPS:
            ratios = sorted(took / max(self._fitted(work), 1e-9) for work, took in self._recent)
            self._correction = ratios[_RECENT_STEPS // 2]

    def _fitted(self, features: tuple[float, ...]) -> float:
        return float(sum(map(mul, self._coefficients, features)))


class StepTimer:
    """Times steps from when they are scheduled and when their output comes back."""

    def __init__(self, model: StepTimeModel, clock: Callable[[], float], stages: int) -> None:
        self.model = model
        self.clock = clock
        self.totals: defaultdict[str, float] = defaultdict(float)
        self._stages = stages
        self._in_flight: deque[tuple[object, float, Work]] = deque(maxlen=_MOST_IN_FLIGHT)
        self._last_done = float("-inf")

    def start(self, step: object, work: Work) -> None:
        self._in_flight.append((step, self.clock(), work))

    def finish(self, step: object) -> None:
        """Called for every step, whether or not it was started here."""
        now = self.clock()
        since_last, self._last_done = now - self._last_done, now
        if not any(started is step for started, _, _ in self._in_flight):
            return
        while (entry := self._in_flight.popleft())[0] is not step:
            pass  # its output never came
        _, scheduled, work = entry
        # A queued step began when the last one ended; after an idle gap, when scheduled.
        seconds = min(since_last, (now - scheduled) / self._stages)
        predicted = self.model.predict(work)
        self.totals["timed_steps"] += 1
        self.totals["predicted_step_seconds"] += predicted
        self.totals["actual_step_seconds"] += seconds
        self.totals["step_error_seconds"] += abs(predicted - seconds)
        self.model.learn(work, seconds)
