"""Learns how long a step takes from the steps themselves.

The device's time is a curve of the step's work. A step that is too large for every CUDA graph
takes that or the launch time, whichever is longer.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul
from statistics import median
from typing import NamedTuple

import numpy as np

from ..log import logger
from ..vllm_view.decodes import Decodes
from ..vllm_view.graphs import USUAL_LARGEST_GRAPH, Graphs
from .launch import LaunchTime
from .regression import fit

# The time for a step's tokens is a line that may bend at these sizes. It rises faster once the
# arithmetic outlasts reading the weights, and more slowly once a step reads every expert.
_KNOTS = (0, *(2**power for power in range(3, 13)))
_STRETCHES = tuple(pairwise((*_KNOTS, math.inf)))
# A typical large value for each of `Work.terms`, and for tokens. They scale the ridge penalty.
_LARGE_VALUES = (1, 1, 16, 2e6, 1e5, 1e5, 1024, 64)
# The ridge penalty on each coefficient and each bend, as a share of one sample's weight. With it,
# one pause cannot rule a size out, and sizes never timed continue the line of those that were.
_RIDGE = 0.01
# A sample's weight halves over this many steps with a prefill, and the fit is redone as often.
_HALF_LIFE = 16
# But old samples keep this weight, or a long run of one size would wash out what the others cost.
_LEAST_WEIGHT = 0.03
# The median of this many steps ignores two pauses, and still follows a change of pace at once.
_RECENT_STEPS = 5
# Times within this factor of each other count as the same, as step times vary by a few percent.
SAME = 1.1
# A launch is worth a line in the log if a graph would make the step this many times as fast.
_COSTLY_LAUNCH = 1.5
# Samples are kept apart by the power of two of their prefill tokens, so that no size is forgotten.
_SIZES, _MOST_SAMPLES_OF_A_SIZE = 16, 64


class Work(NamedTuple):
    decodes: Decodes
    prefill_tokens: int = 0
    chunks: int = 0
    # The query-key pairs that the chunks compute.
    pairs: float = 0.0
    encoder_tokens: int = 0

    @staticmethod
    def of(decodes: Decodes, chunks: Iterable[tuple[int, int]], encoder_tokens: int = 0) -> "Work":
        tokens = count = 0
        pairs = 0.0
        for start, size in chunks:
            tokens, count, pairs = tokens + size, count + 1, pairs + size * (start + size / 2)
        return Work(decodes, tokens, count, pairs, encoder_tokens)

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


class Price(NamedTuple):
    """What prompts cost the device in steps that take the whole budget, as stock's do."""

    per_token: float
    per_pair: float

    def of(self, start: int, tokens: int) -> float:
        return tokens * (self.per_token + self.per_pair * (start + tokens / 2))


# An 8B model on an H100. It only orders the prompts that come before any step has been timed.
_FIRST_GUESS = Price(25e-6, 1e-9)


class StepTimeModel:
    def __init__(self, budget: int, graphs: Graphs) -> None:
        self.budget = budget
        self.graphs = graphs
        self.launch = LaunchTime()
        self._measured_on = Work(Decodes())
        self._has_advised = False
        self.largest_prefill = 0
        self.price = _FIRST_GUESS
        width = len(_PENALTY)
        # By power of two of prefill tokens. A row is a sample's features and its time.
        self._rows = np.zeros((_SIZES, _MOST_SAMPLES_OF_A_SIZE, width + 1))
        self._taken_at = np.zeros((_SIZES, _MOST_SAMPLES_OF_A_SIZE))
        self._counts = [0] * _SIZES
        self._samples = self._prefill_samples = 0
        self._times: deque[float] = deque(maxlen=_MOST_SAMPLES_OF_A_SIZE)
        self._recent: deque[tuple[Sequence[Work], float]] = deque(maxlen=_RECENT_STEPS)
        # Their times over what the fit says of them.
        self._ratios: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._fit = np.zeros(width)
        self._adopt(1.0)

    @property
    def has_evidence(self) -> bool:
        """Whether so many prefills have been timed that a pause in one or two decides nothing."""
        return len(self._ratios) == _RECENT_STEPS

    @property
    def has_timed_decodes(self) -> bool:
        """Until then, the time of a step without a prefill is a guess from those with one."""
        return self._counts[0] >= _RECENT_STEPS

    def set_budget(self, budget: int) -> None:
        self.budget = budget
        self._adopt(self._pace)

    def predict(self, work: Work) -> float:
        seconds = self.on_device(work)
        return max(seconds, self.launch.seconds) if self.is_beyond_graphs(work) else seconds

    def on_device(self, work: Work) -> float:
        return self.besides_tokens(work) + self.for_tokens(self._padded(work))

    def is_beyond_graphs(self, work: Work) -> bool:
        """Where no step has a graph, all are launched alike, and the curve includes that."""
        return bool(self.graphs.sizes) and not self.graphs.cover(work.tokens, work.chunks > 0)

    def besides_tokens(self, work: Work) -> float:
        return float(sum(map(mul, self._prices, work.terms())))

    def for_tokens(self, tokens: int) -> float:
        at = bisect_right(_KNOTS, tokens) - 1
        return self._heights[at] + self._slopes[at] * (tokens - _KNOTS[at])

    def for_decodes(self, decodes: Decodes) -> float:
        """What decodes cost even in the largest step."""
        return self.price.per_token * decodes.tokens + self._prices[4] * decodes.context

    def most_tokens(self, work: Work, start: int, seconds: float, encoder_tokens: int = 0) -> float:
        """The largest chunk from `start` that can join `work` in a step of that length."""
        # Where tokens are free, rounding alone would decide between none and all.
        spare = seconds + 1e-9 - self.besides_tokens(work.with_chunk(start, 0, encoder_tokens))
        per_pair, so_far, tokens = self._prices[3], work.tokens, 0.0
        for (low, high), height, slope in zip(_STRETCHES, self._heights, self._slopes, strict=True):
            if so_far < high:
                left = spare - height - slope * (so_far - low)
                tokens = _root(per_pair, slope + per_pair * start, left)
                if so_far + tokens <= high:
                    break
        if self.graphs.sizes and seconds + 1e-9 < self.launch.seconds:
            tokens = min(tokens, self.graphs.largest - so_far)
        # Half a token, so that rounding does not cost a step that just fits a whole size.
        return min(tokens, self.graphs.round_down(so_far + tokens + 0.5) - so_far)

    def learn(self, steps: Sequence[Work], seconds: float) -> float:
        """Takes the time of these steps together. Returns what the model would have predicted."""
        predicted = sum(map(self.predict, steps))
        prefill_tokens = max([work.prefill_tokens for work in steps])
        self.largest_prefill = max(self.largest_prefill, prefill_tokens)
        if prefill_tokens:
            self.launch.count_step()
        if device_s := self._time_on_device(steps, seconds, predicted):
            self._add_sample(steps, device_s, prefill_tokens)
        return predicted

    def measure_launch(self, work: Work, seconds: float) -> None:
        known_s = self.launch.measured_s or math.inf
        if known_s < seconds <= SAME * self.on_device(work):
            seconds = known_s  # The device alone explains it, so it shows no slower launch.
        else:
            self._measured_on = work
        self.launch.measure(seconds)

    def _advise_on_graphs(self) -> None:
        """Once, when a step that a larger graph could cover spends most of its time on the host."""
        if self._has_advised or not self.launch.seconds or self._prefill_samples < _HALF_LIFE:
            return
        size = min(self.budget, max(USUAL_LARGEST_GRAPH, 2 * self.graphs.largest))
        with_graph_s = self.on_device(Work(Decodes()).with_chunk(0, size))
        # It may have been measured before the curve could tell the device's time from the host's.
        if self.launch.seconds > _COSTLY_LAUNCH * max(
            with_graph_s, self.on_device(self._measured_on)
        ):
            self._has_advised = True
            logger.info(
                "vllm-prefill: a step of over %d tokens has no CUDA graph, and takes at least "
                "%.0f ms. With --max-cudagraph-capture-size %d, a step of that size would take "
                "about %.0f ms. Larger graphs take memory from the KV cache.",
                self.graphs.largest,
                1000 * self.launch.seconds,
                size,
                1000 * with_graph_s,
            )

    def _time_on_device(self, steps: Sequence[Work], seconds: float, predicted: float) -> float:
        """0 if the launch hid it. Fitting such steps would make a ramp of the jump."""
        if not (beyond := [self.on_device(work) for work in steps if self.is_beyond_graphs(work)]):
            return seconds
        launch_s = self.launch.seconds
        # The noise in a sum of steps is smaller than in one, by the root of their number.
        is_as_predicted = seconds <= predicted * SAME ** (2 / math.sqrt(len(steps)))
        if self.launch.is_due or (min(beyond) < launch_s and is_as_predicted):
            return 0.0
        if seconds <= SAME * launch_s and predicted > SAME**2 * seconds:
            # The curve is too high, by an unknown amount. Lowered only as far as the launch time,
            # it would keep every larger step from being tried.
            return seconds / 2
        return seconds

    def _padded(self, work: Work) -> int:
        return self.graphs.round_up(work.tokens) if work.chunks else work.tokens

    def _features(self, work: Work) -> list[float]:
        tokens = self._padded(work)
        return [*work.terms(), *[max(0, min(tokens, high) - low) for low, high in _STRETCHES]]

    def _add_sample(self, steps: Sequence[Work], seconds: float, prefill_tokens: int) -> None:
        predicted = sum(map(self.on_device, steps))
        size = min(prefill_tokens.bit_length(), _SIZES - 1)
        place = size, self._counts[size] % _MOST_SAMPLES_OF_A_SIZE
        features = map(sum, zip(*map(self._features, steps), strict=True))
        self._rows[place] = [*features, seconds]
        self._prefill_samples += prefill_tokens > 0
        self._taken_at[place] = self._prefill_samples
        self._counts[size] += 1
        self._samples += 1
        self._times.append(seconds)
        if prefill_tokens:
            self._recent.append((steps, seconds))
            self._ratios.append(self._pace * seconds / (predicted or seconds))
        is_new_size = self._counts[size] <= _RECENT_STEPS
        if self._forgets_old_pace() or is_new_size or self._samples % _HALF_LIFE == 0:
            self._refit()
        if len(self._ratios) == _RECENT_STEPS and (prefill_tokens or self._pace == 1):
            self._adopt(median(self._ratios))

    def _forgets_old_pace(self) -> bool:
        """Rescales older samples when all steps have become slower, or faster, alike.

        A fit through samples of two paces would put the difference down to the wrong terms.
        """
        if len(self._ratios) < _RECENT_STEPS:
            return False
        low, high = min(self._ratios), max(self._ratios)
        if has_changed := high <= SAME * low and (low > SAME**2 or high < SAME**-2):
            older = self._taken_at <= self._prefill_samples - _RECENT_STEPS
            self._rows[older, :-1] /= median(self._ratios)
        return has_changed

    def _refit(self) -> None:
        rows = self._rows.reshape(_SIZES * _MOST_SAMPLES_OF_A_SIZE, -1)
        weights = np.exp2((self._taken_at.ravel() - self._prefill_samples) / _HALF_LIFE)
        # Errors count relative to the time taken, so a compile pause has next to no weight.
        # The floor keeps a time near zero, as of two outputs that came together, from dominating.
        typical_s = median(self._times)
        weights = np.maximum(weights, _LEAST_WEIGHT) / np.maximum(rows[:, -1], typical_s / 2) ** 2
        sums, penalty = (rows.T * weights) @ rows, _PENALTY / typical_s**2
        self._fit = fit(sums[:-1, :-1] + penalty, sums[:-1, -1], self._fit)
        self._adopt(1.0)
        self._ratios.clear()
        self._ratios.extend(took / sum(map(self.on_device, steps)) for steps, took in self._recent)
        self._advise_on_graphs()

    def _adopt(self, pace: float) -> None:
        """`pace` scales the fit to the last few steps."""
        self._pace = pace
        values: list[float] = (pace * self._fit).tolist()
        self._prices, self._slopes = values[: -len(_KNOTS)], values[-len(_KNOTS) :]
        rises = (s * (high - low) for s, (low, high) in zip(self._slopes, _STRETCHES, strict=True))
        # Never zero, so that a time can be divided by.
        self._heights = list(accumulate(rises, initial=1e-9))[:-1]
        if self._prefill_samples:
            whole = sum(self._prices[:3]) + self.for_tokens(self.budget)
            self.price = Price(whole / self.budget, self._prices[3])


def _penalty() -> np.ndarray:
    """As samples that say zero: one for each term, for the last slope, and for each bend."""
    terms = len(_LARGE_VALUES) - 1
    rows = np.diag([*_LARGE_VALUES[:-1], 0, *_KNOTS[1:]])
    rows[terms, -1] = _LARGE_VALUES[-1]
    for at, knot in enumerate(_KNOTS[1:], terms + 1):
        rows[at, at - 1] = -knot
    return np.asarray(_RIDGE * rows.T @ rows)


_PENALTY = _penalty()


def _root(curve: float, slope: float, spare: float) -> float:
    """The n at which curve * n * n / 2 + slope * n reaches `spare`."""
    if not 0 < spare < math.inf:
        return max(0.0, spare)
    denominator = slope + math.sqrt(slope * slope + 2 * curve * spare)
    return 2 * spare / denominator if denominator else math.inf
