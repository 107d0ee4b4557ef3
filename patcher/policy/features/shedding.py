"""Refuses a new request that would miss its TTFT target, or make an accepted one miss its own."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..vllm_view.release import Release, Request, Scheduler
from ..config import Config
from ..vllm_view.decodes import Decodes, measure_decodes
from .holding import MAIN, MOST_LOOKED_AT, Lineup
from ..pacing import Pacing
from ..step.queue import WaitingQueue
from ..vllm_view.state import Key, attempt_of, state_of, tokens_left
from ..adaptive.step_time import StepTimeModel, Work
from .targets import is_flex, ttft_target_s

# The share of a target that is planned with. Decodes that begin meanwhile slow the prefills.
_MARGIN = 0.75
_RECENT_FINISHES = 32
# Under shedding the queue is short, so no more than this many are weighed.
_MOST_WAITING = 256


class _Prompt(NamedTuple):
    key: Key
    # The time that it needs at the present pace, and the time left until its target.
    seconds: float
    slack_s: float


class Overload:
    def __init__(
        self,
        scheduler: Scheduler,
        release: Release,
        model: StepTimeModel,
        lineup: Lineup,
        pacing: Pacing,
    ) -> None:
        self._scheduler = scheduler
        self._release = release
        self._model = model
        self._lineup = lineup
        self._pacing = pacing
        self._finishes: deque[float] = deque(maxlen=_RECENT_FINISHES)
        self._refused: set[str] = set()
        self._overloaded_until = -math.inf

    def note_finished(self, request_ids: set[str], now: float) -> None:
        """vLLM reports refused requests as finished too."""
        self._finishes.extend([now] * len(request_ids - self._refused))
        self._refused.clear()

    def refusal(
        self, request: Request, queue: WaitingQueue, config: Config, step_s: float, now: float
    ) -> float | None:
        """The seconds after which to retry, infinite if no wait helps, or None to accept."""
        if not self._model.largest_prefill:
            return None  # no step has been timed yet
        alone = Work(Decodes()).with_chunk(attempt_of(request).hit.cached, tokens_left(request))
        if self._model.predict(alone) > ttft_target_s(request, config):
            self._refused.add(request.request_id)
            return math.inf
        new, accepted, delay_s = self._forecast(request, queue, config, step_s, now)
        backlog_s = delay_s + sum(prompt.seconds for prompt in accepted)
        if is_flex(request):
            # Before any other is refused, and for as long as others are.
            is_tight = any(0 < prompt.slack_s < 2 * backlog_s for prompt in accepted)
            is_late = backlog_s + new.seconds > new.slack_s
            if not (is_tight or is_late or now < self._overloaded_until):
                return None
        elif _fits(new, accepted, delay_s):
            return None
        elif accepted or delay_s:
            self._overloaded_until = now + max(1.0, backlog_s)
        else:
            return None  # alone on an idle server it needs no margin
        self._refused.add(request.request_id)
        return backlog_s

    def _forecast(
        self, request: Request, queue: WaitingQueue, config: Config, step_s: float, now: float
    ) -> tuple[_Prompt, list[_Prompt], float]:
        """The new prompt, the accepted ones, and the time before any of them can start."""
        lineup, running = self._lineup, self._scheduler.running
        decodes = measure_decodes(self._scheduler, set(filter(is_flex, running)))
        pace, step_s = self._pacing.pace(decodes, step_s)

        def prompt(request: Request) -> _Prompt:
            slack_s = state_of(request).arrived + ttft_target_s(request, config) - now
            return _Prompt(lineup.key(request, config), lineup.work_left(request) * pace, slack_s)

        holds = (entry for hold in queue.holds.values() for entry in hold.lane[:MOST_LOOKED_AT])
        waiting = [r for _, r in (*queue.lanes[MAIN][:_MOST_WAITING], *holds) if not is_flex(r)]
        partial = [r for r in running if r.is_prefill_chunk and not is_flex(r)]
        # The steps in flight come first.
        delay_s = 2 * step_s if running else 0.0
        if self._finishes:
            each_s = (now - self._finishes[0]) / len(self._finishes)
            delay_s += each_s * self._places_lacking([*waiting, request], partial)
        return prompt(request), list(map(prompt, waiting + partial)), delay_s

    def _places_lacking(self, waiting: list[Request], partial: list[Request]) -> int:
        """How many running requests must end before these have sequences and KV room."""
        scheduler, release = self._scheduler, self._release
        flex = [r.num_computed_tokens for r in scheduler.running if is_flex(r)]
        if not (staying := len(scheduler.running) - len(flex)):
            return 0
        pool = scheduler.kv_cache_manager.block_pool
        tokens = sum([r.num_tokens - r.num_computed_tokens for r in waiting + partial]) - sum(flex)
        missing = tokens * release.blocks_per_token - pool.get_num_free_blocks()
        for_room: int = math.ceil(missing * staying / pool.num_gpu_blocks)
        return max(0, staying + len(waiting) - release.max_sequences, for_room)


def _fits(new: _Prompt, accepted: Sequence[_Prompt], delay_s: float) -> bool:
    """Whether it ends in time, and so does each after it that would have without it."""
    end_s = delay_s
    for prompt in sorted((*accepted, new)):
        end_s += prompt.seconds
        is_at_stake = prompt.key > new.key and end_s - new.seconds <= prompt.slack_s
        if (prompt is new or is_at_stake) and end_s > _MARGIN * prompt.slack_s:
            return False
    return True
