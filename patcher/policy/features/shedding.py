"""Refuses a new request that would miss its TTFT target, or make an accepted one miss its own.

It goes by present evidence. A refused request is never timed, so a wrong forecast could never be
put right by those that it refuses. An idle server therefore refuses nobody, and forgets how fast
requests used to end.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..adaptive.planner import MAIN, Adaptive
from ..adaptive.size import Waiters, step_limit
from ..adaptive.step_time import Work
from ..step.admission import MOST_LOOKED_AT
from ..step.stats import StepRecord
from ..targets import is_flex, ttft_target_s
from ..vllm_view.decodes import Decodes, measure_decodes
from ..vllm_view.release import Request
from ..vllm_view.state import Key, state_of, stretch_left

# The share of a target that is planned with. Decodes that begin meanwhile slow the prefills.
_MARGIN = 0.75
_MOST_FINISHES = 32
# Under shedding the queue is short, so no more than this many are weighed.
_MOST_WAITING = 256


class _Prompt(NamedTuple):
    key: Key
    # The time that it needs at the present pace, and the time left until its target.
    seconds: float
    slack_s: float


class WithShedding(Adaptive):
    _overloaded_until = -math.inf

    @cached_property
    def _accepted(self) -> set[str]:
        """By id. vLLM reports a refused request as finished too, though it freed nothing."""
        return set()

    @cached_property
    def _finishes(self) -> deque[float]:
        """When the server last had nothing to do, and when requests have ended since."""
        return deque(maxlen=_MOST_FINISHES)

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        self._accepted.add(request.request_id)
        super().on_queued(request, is_new, now)

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        ended = self._accepted & output.finished_req_ids
        self._accepted.difference_update(ended)
        if self.config.shed_late:
            self._finishes.extend([self.now] * len(ended))
        super().on_scheduled(output, step)

    def refusal(self, request: Request) -> float | None:
        if not self._scheduler.requests:
            self._finishes.clear()
            self._finishes.append(self.now)
            self._accepted.clear()
            self._overloaded_until = -math.inf
            return None
        if not self._model.has_evidence:
            return None
        now, alone = self.now, Work.of(Decodes(), [stretch_left(request)])
        if self._model.predict(alone) > ttft_target_s(request, self.config):
            return math.inf
        self._start_waiting(request, now, is_accepted=False)
        new, accepted, delay_s = self._forecast(request)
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
            return None  # with nobody in its way it needs no margin
        return backlog_s

    def _forecast(self, request: Request) -> tuple[_Prompt, list[_Prompt], float]:
        """The new prompt, the accepted ones, and the time before any of them can start."""
        queue, running, now = self.queue, self._scheduler.running, self.now
        holds = (entry for hold in queue.holds.values() for entry in hold.lane[:MOST_LOOKED_AT])
        waiting = [r for _, r in (*queue.lanes[MAIN][:_MOST_WAITING], *holds) if not is_flex(r)]
        partial = [r for r in running if r.is_prefill_chunk and not is_flex(r)]
        keys = self._rivals(request, waiting + partial)
        pace, step_s = self._pace(len(keys))
        # The steps in flight come first, unless they belong to prompts that do not count for it.
        is_behind_steps = running and all(r in keys for r in partial)
        delay_s = max(2, self._release.steps_in_flight) * step_s if is_behind_steps else 0.0
        waiting, partial = ([r for r in some if r in keys] for some in (waiting, partial))

        def prompt(request: Request) -> _Prompt:
            slack_s = state_of(request).arrived + ttft_target_s(request, self.config) - now
            return _Prompt(keys[request], self._work_left(request) * pace, slack_s)

        if self._finishes:
            each_s = (now - self._finishes[0]) / len(self._finishes)
            delay_s += each_s * self._places_lacking([*waiting, request], partial)
        return prompt(request), list(map(prompt, waiting + partial)), delay_s

    def _rivals(self, request: Request, others: list[Request]) -> dict[Request, Key]:
        """It and the prompts that it is weighed against, each with its place in the order."""
        return {r: self._key(r, self._work_left(r)) for r in (request, *others)}

    def _pace(self, prompts: int) -> tuple[float, float]:
        """The seconds that a second of work takes beside the decodes, and such a step's length."""
        model, target_s = self._model, self._target_s
        decodes = measure_decodes(self._scheduler, set(filter(is_flex, self._scheduler.running)))
        waiters = Waiters(decodes.requests + 1, prompts, target_s, target_s < math.inf)
        seconds = step_limit(model, decodes, 0, 1, model.budget, waiters).seconds
        tokens = max(1, round(min(model.most_tokens(Work(decodes), 0, seconds), model.budget)))
        seconds = model.predict(Work.of(decodes, [(0, tokens)]))
        return seconds / self._price.of(0, tokens), seconds

    def _places_lacking(self, waiting: list[Request], partial: list[Request]) -> int:
        """How many running requests must end before these have sequences and KV room."""
        scheduler, release = self._scheduler, self._release
        flex = [r.num_computed_tokens for r in scheduler.running if is_flex(r)]
        if not (staying := len(scheduler.running) - len(flex)):
            return 0
        pool = release.pool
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
