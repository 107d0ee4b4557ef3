"""What the guard calls, in the order of one step."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ..config import Config
from ..vllm_view.chunk import Alignment
from ..vllm_view.prefix import PrefixCache
from ..vllm_view.release import Release, Request, Scheduler
from ..vllm_view.state import RequestState, is_new_prompt, state_of
from .parts import Parts
from .planner import Planner
from .reasons import Reason
from .stats import Stats, StepRecord
from .step import Start, Step
from .waiting import Waiting


class PrefillPolicy:
    def __init__(
        self, scheduler: Scheduler, release: Release, planner: Planner, clock: Callable[[], float]
    ) -> None:
        self.planner = planner
        self.clock = clock
        self.release = release
        cache = PrefixCache(scheduler, release)
        waiting = Waiting(release, cache, planner.num_lanes, planner.position, self._on_queued)
        alignment = Alignment(scheduler, release)
        self._parts = Parts(scheduler, release, alignment, cache, waiting, planner)
        self.queue = planner.queue = waiting.queue
        self.stats = Stats(waiting, release)
        # Only inside `schedule()`: the decodes that sit it out, and its plan if it has prompts.
        self.paused: Collection[Request] = ()
        self._step: Step | None = None

    def take_over(self, other_queues: list[Any]) -> None:
        """`other_queues` are those beside the policy's in which vLLM keeps waiting requests."""
        scheduler = self._parts.scheduler
        self.release.other_queues += other_queues
        for request in scheduler.requests.values():
            request.prefill_state = RequestState()  # whatever an earlier policy knew is void
        for request in scheduler.running:
            self._parts.waiting.adopt(request)

    def reconfigure(self, config: Config) -> None:
        parts = self._parts
        self.planner.config = config
        self.planner.on_reconfigured()
        self._parts = replace(parts, alignment=Alignment(parts.scheduler, parts.release))
        parts.waiting.queue.reorder_all()

    def refusal(self, request: Request) -> float | None:
        """For a new request: None to accept it, or the seconds after which to try again."""
        if not self.planner.config.shed_late:
            return None
        state_of(request).arrived = self.planner.now = self.clock()
        self._parts.cache.look_up(request)
        return self.planner.refusal(request)

    def before_step(self) -> list[Request]:
        """The requests to preempt."""
        self.planner.now = self.clock()
        self.paused, victims = self.planner.before_step()
        return victims

    def begin_step(
        self, token_budget: int, throttled: bool, has_preempted: bool, scheduled: dict[str, int]
    ) -> None:
        parts = self._parts
        prefilling = [request for request in parts.scheduler.running if request.is_prefill_chunk]
        if prefilling or parts.waiting:
            start = Start(token_budget, throttled, has_preempted, self.paused)
            self._step = Step(parts, self.planner, prefilling, start, scheduled)
        else:
            self.planner.on_decodes_alone(self.paused)

    def running_chunk(self, request: Request, num_new_tokens: int) -> int:
        if not request.is_prefill_chunk:
            return 0 if request in self.paused else num_new_tokens
        return self._step.running_chunk(request, num_new_tokens) if self._step else 0

    def next_offer(self) -> Request | None:
        """The next planned admission from the policy's own queue."""
        return self._step.next_offer() if self._step else None

    def first_chunk(self, request: Request, computed: int, num_new_tokens: int) -> int:
        assert self._step
        return self._step.first_chunk(request, computed, num_new_tokens)

    def admits(self, request: Request, computed: int, num_new_tokens: int) -> bool:
        """vLLM has made its own cuts, and is about to allocate."""
        assert self._step
        return self._step.admits(request, computed, num_new_tokens)

    def end_step(self, output: object) -> StepRecord | None:
        step, self._step, self.paused = self._step, None, ()
        record = step.finish() if step else None
        self.stats.record(record)
        self._parts.waiting.ask_connector()
        self.planner.now = self.clock()
        self.planner.on_scheduled(output, record)
        return record

    def step_done(self, output: object) -> None:
        self.planner.now = self.clock()
        self.planner.on_output(output)

    def gauges(self) -> dict[str, float]:
        partial = [request for request in self._parts.scheduler.running if request.is_prefill_chunk]
        usual = {"slots_in_use": len(partial), "long_slots_in_use": 0.0}
        return usual | self.planner.gauges(partial)

    def with_no_reason_to_wait(self) -> list[Request]:
        """Neither one of vLLM's, nor a hold that the operator has asked for."""
        if self.release.remote_loads():
            return []
        now, longest_s = self.clock(), self.planner.config.max_cold_wait_s

        def is_held(state: RequestState) -> bool:
            return state.is_held and now - state.arrived < longest_s

        requests = (r for r in self._parts.scheduler.requests.values() if not r.is_finished())
        return [r for r in requests if self.release.is_ready(r) and not is_held(state_of(r))]

    def take_gains(self) -> dict[str, float]:
        """What the counters have gained since the last call."""
        return self.stats.take_gains(self.planner.counters())

    def take_metrics(self) -> dict[str, float]:
        return self.take_gains() | self.gauges()

    def explain(self) -> dict[str, Reason]:
        """Why each prompt got nothing in the last step, by request id. Walks the whole queue."""
        return self.stats.explain()

    def _on_queued(self, request: Request) -> None:
        state, now = state_of(request), self.clock()
        if is_new := is_new_prompt(request):
            state.prompt_tokens, state.arrived = request.num_prompt_tokens, now
        self.planner.on_queued(request, is_new, now)
