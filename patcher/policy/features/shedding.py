"""Refuses a new request that would miss its TTFT target, or make an accepted one miss its own.

It goes by present evidence. A refused request is never timed, so a wrong forecast could never be
put right by those that it refuses. An idle server therefore refuses nobody, and forgets how fast
requests used to end.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..adaptive.feature import Feature
from ..adaptive.planner import MAIN, Adaptive
from ..adaptive.size import Waiters, step_limit
from ..adaptive.step_time import Work
from ..step.admission import MOST_LOOKED_AT
from ..step.stats import StepRecord
from ..targets import is_flex, ttft_target_s
from ..vllm_view.decodes import Decodes, measure_decodes
from ..vllm_view.release import Request
from ..vllm_view.state import Key, state_of, stretch_left

# A forecast must fit in this share of the time left, as decodes that begin meanwhile slow the
# prefills. It was chosen on the Mooncake trace.
_MARGIN = 0.75
# The rate at which sequences come free is the mean over this many, so that it follows the load.
_MOST_FINISHES = 32
# Waiting prompts that a forecast looks at. Under shedding the queue is seldom longer.
_MOST_WAITING = 256


class _Prompt(NamedTuple):
    key: Key
    # The time that it needs at the present pace, and the time left until its target.
    seconds: float
    slack_s: float


class Shedding(Feature):
    def __init__(self, planner: Adaptive) -> None:
        self._planner, self._scheduler, self._release = planner, planner.scheduler, planner.release
        self._overloaded_until = -math.inf
        # By id. vLLM reports a refused request as finished too, though it frees nothing.
        self._accepted = set(self._scheduler.requests)
        # When the server last had nothing to do, and when requests have ended since.
        self._finishes: deque[float] = deque(maxlen=_MOST_FINISHES)

    @staticmethod
    def is_wanted(planner: Adaptive) -> bool:
        return planner.config.shed_late

    def on_queued(self, request: Request, is_new: bool, now: float) -> None:
        self._accepted.add(request.request_id)

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        ended = self._accepted & output.finished_req_ids
        self._accepted -= ended
        if self._planner.config.shed_late:
            self._finishes.extend([self._planner.now] * len(ended))

    def refusal(self, request: Request) -> float | None:
        planner, now = self._planner, self._planner.now
        if not self._scheduler.requests:
            self._finishes.clear()
            self._finishes.append(now)
            self._accepted.clear()
            self._overloaded_until = -math.inf
            return None
        if not planner.model.has_evidence:
            return None
        alone = Work.of(Decodes(), [stretch_left(request)])
        if planner.model.predict(alone) > ttft_target_s(request, planner.config):
            return math.inf
        planner.start_waiting(request, now, is_accepted=False)
        new, accepted, delay_s = self._forecast(request)
        backlog_s = delay_s + sum(prompt.seconds for prompt in accepted)
        if is_flex(request):
            # It is refused before any other would be, and for as long as others are.
            is_tight = any(0 < prompt.slack_s < 2 * backlog_s for prompt in accepted)
            is_late = backlog_s + new.seconds > new.slack_s
            return backlog_s if is_tight or is_late or now < self._overloaded_until else None
        if _fits(new, accepted, delay_s) or not (accepted or delay_s):
            return None  # With nobody in its way it needs no margin.
        self._overloaded_until = now + max(1.0, backlog_s)
        return backlog_s

    def _forecast(self, request: Request) -> tuple[_Prompt, list[_Prompt], float]:
        """The new prompt, the accepted ones, and the time before any of them can start."""
        planner, running = self._planner, self._scheduler.running
        lanes = [each.lane[:MOST_LOOKED_AT] for each in planner.queue.deferrals.values()]
        lanes.insert(0, planner.queue.lanes[MAIN][:_MOST_WAITING])
        waiting = [r for lane in lanes for _, r in lane if not is_flex(r)]
        partial = [r for r in running if r.is_prefill_chunk and not is_flex(r)]
        keys = {r: planner.key(r, planner.work_left(r)) for r in (request, *waiting, *partial)}
        for feature in planner.features:
            keys = feature.rivals(request, keys)
        pace, step_s = self._pace(len(keys))
        # The steps in flight come first, unless they belong to prompts that do not count for it.
        is_behind_steps = running and all(r in keys for r in partial)
        delay_s = max(2, self._release.steps_in_flight) * step_s if is_behind_steps else 0.0
        waiting, partial = ([r for r in some if r in keys] for some in (waiting, partial))
        lacking = self._places_lacking([*waiting, request], partial) if self._finishes else 0
        if lacking and not any(feature.can_make_room(request) for feature in planner.features):
            delay_s += (planner.now - self._finishes[0]) / len(self._finishes) * lacking

        def prompt(each: Request) -> _Prompt:
            slack_s = state_of(each).arrived + ttft_target_s(each, planner.config) - planner.now
            return _Prompt(keys[each], planner.work_left(each) * pace, slack_s)

        return prompt(request), list(map(prompt, waiting + partial)), delay_s

    def _pace(self, prompts: int) -> tuple[float, float]:
        """The seconds that a second of work takes beside the decodes, and such a step's length."""
        model, target_s = self._planner.model, self._planner.target_s
        decodes = measure_decodes(self._scheduler, set(filter(is_flex, self._scheduler.running)))
        waiters = Waiters(decodes, decodes.requests + 1, prompts, target_s, target_s < math.inf)
        seconds = step_limit(model, 0, 1, model.budget, waiters).seconds
        tokens = max(1, round(min(model.most_tokens(Work(decodes), 0, seconds), model.budget)))
        seconds = model.predict(Work.of(decodes, [(0, tokens)]))
        return seconds / self._planner.price.of(0, tokens), seconds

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
