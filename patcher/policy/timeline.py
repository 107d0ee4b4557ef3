"""The times of each step and each request. The policy, metrics, log and recording read these."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from .vllm_view.release import Request, Scheduler

# A step asks this many waiting prompts why they wait, in rotation, so a deep queue costs no more.
_ASKED_PER_STEP = 4


@dataclass(slots=True, eq=False)
class TimedStep:
    """A step that has tokens. The guard's `StepTimer` makes it, and fills in its end."""

    output: Any
    scheduled: float
    ended: float = math.inf
    previous_ended: float = -math.inf
    # The newest step in flight when this one's output came.
    next_launch: "TimedStep | None" = None
    # What each reader noted when the step was scheduled, for when its output comes.
    notes: dict[object, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """A queued step begins when the one before it ends."""
        return self.ended - max(self.scheduled, self.previous_ended)


@dataclass(slots=True, eq=False)
class Timeline:
    request: Request
    # When the API server got it, before tokenizing, and when the scheduler did.
    arrived: float
    queued: float
    scheduled: float | None = None
    first_token: float | None = None
    cached_tokens: int = 0
    # Seconds until its first token, by the names in `recorder.layout.SPENT_ON`.
    spent: dict[str, float] = field(default_factory=dict)
    # `Timelines.prefill_s` at its first token.
    prefill_s: float = 0.0
    # Under speculative decoding: its steps since its first token, and the drafts that they checked.
    decode_steps: int = 0
    drafts: int = 0
    _cause: str | None = None
    _cause_since: float = 0.0

    @property
    def pauses(self) -> int:
        """Between its outputs. Tokens that come in one step have no pause between them."""
        return self.decode_steps or self.request.num_tokens - self.request.num_prompt_tokens - 1

    def spend(self, cause: str, seconds: float) -> None:
        self.spent[cause] = self.spent.get(cause, 0.0) + seconds

    def waits_for(self, cause: str | None, now: float) -> None:
        if self._cause:
            self.spend(self._cause, now - self._cause_since)
        self._cause, self._cause_since = cause, now


class Timelines:
    def __init__(self, scheduler: Scheduler) -> None:
        # The time that prompts have taken of all steps so far.
        self.prefill_s = 0.0
        self._scheduler = scheduler
        # By request id: all requests, and those that have no token yet.
        self._unfinished: dict[str, Timeline] = {}
        self._unanswered: OrderedDict[str, Timeline] = OrderedDict()

    def arrived(self, request: Request, now: float, wall_now: float, idle_since: float) -> None:
        # The API server stamps a request by the wall clock.
        timeline = Timeline(request, now - max(0.0, wall_now - request.arrival_time), now)
        self._unfinished[request.request_id] = self._unanswered[request.request_id] = timeline
        if not self._scheduler.requests:  # No step kept it waiting, so that was its tokenizing.
            timeline.spend("own", now - max(timeline.arrived, idle_since))

    def scheduled(
        self,
        output: Any,
        step: TimedStep | None,
        now: float,
        cause_of_waiting: Callable[[Request], str | None],
    ) -> None:
        if not (unanswered := self._unanswered):
            return
        tokens, chunks = output.num_scheduled_tokens, []
        for new in output.scheduled_new_reqs:
            if (first := unanswered.get(new.req_id)) and first.scheduled is None:
                first.scheduled, first.cached_tokens = now, new.num_computed_tokens
        for request_id in unanswered.keys() & tokens.keys():
            timeline = unanswered[request_id]
            timeline.waits_for(None, now)
            share = tokens[request_id] / output.total_num_scheduled_tokens
            chunks.append((timeline, share, not timeline.request.is_prefill_chunk))
        if step:
            step.notes[self] = chunks
        for request_id, timeline in list(islice(unanswered.items(), _ASKED_PER_STEP)):
            unanswered.move_to_end(request_id)
            if request_id not in tokens:
                timeline.waits_for(cause_of_waiting(timeline.request), now)

    def step_done(self, step: TimedStep) -> list[Timeline]:
        """Returns those that have got their first token."""
        if self._scheduler.num_spec_tokens:
            self._count_drafts(step.output)
        answered = []
        for timeline, share, is_last_chunk in step.notes.get(self, ()):
            timeline.spend("own", share * step.seconds)
            self.prefill_s += share * step.seconds
            request_id = timeline.request.request_id
            if is_last_chunk and self._unanswered.get(request_id) is timeline:
                answered.append(self._unanswered.pop(request_id))
        for timeline in answered:
            timeline.waits_for(None, step.ended)
            timeline.first_token, timeline.prefill_s = step.ended, self.prefill_s
        return answered

    def _count_drafts(self, output: Any) -> None:
        drafts = output.scheduled_spec_decode_tokens
        for request_id, tokens in output.num_scheduled_tokens.items():
            timeline, count = self._unfinished.get(request_id), len(drafts.get(request_id, ()))
            if timeline and timeline.first_token is not None and tokens == 1 + count:
                timeline.decode_steps += 1
                timeline.drafts += count

    def finished(self, request: Request, now: float) -> Timeline | None:
        if timeline := self._unanswered.pop(request.request_id, None):
            timeline.waits_for(None, now)
        return self._unfinished.pop(request.request_id, None)
