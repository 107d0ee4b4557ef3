"""A running policy: its planner, its queue and its counts. It starts a `Step` for each step."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ..config import Config
from ..timeline import TimedStep
from ..vllm_view.chunk import Alignment
from ..vllm_view.prefix import PrefixCache
from ..vllm_view.release import Release, Request, Scheduler
from ..vllm_view.state import RequestState, is_new_prompt, state_of
from .parts import Parts
from .planner import Planner
from .reasons import Reason
from .stats import Stats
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

    def take_over(self, other_queues: list[Any]) -> None:
        """`other_queues` are those beside the policy's in which vLLM keeps waiting requests."""
        scheduler = self._parts.scheduler
        self.release.other_queues += other_queues
        for requests in (scheduler.running, *other_queues):
            for request in requests:
                request.prefill_state = RequestState()  # What an earlier policy knew is void.
        for request in scheduler.running:
            self._parts.waiting.adopt(request)

    def take_in(self, request: Request) -> None:
        """A request that has been waiting in vLLM's own queue."""
        request.prefill_state = RequestState()
        self.queue.add_request(request)

    def reconfigure(self, config: Config) -> None:
        parts = self._parts
        self.planner.config = config
        self.planner.on_reconfigured()
        self._parts = replace(parts, alignment=Alignment(parts.scheduler, parts.release))
        self.queue.start_reordering()

    def refusal(self, request: Request) -> float | None:
        """For a new request: None to accept it, or the seconds after which to try again."""
        if not self.planner.config.shed_late:
            return None
        state_of(request).arrived = self.planner.now = self.clock()
        self._parts.cache.look_up(request)
        return self.planner.refusal(request)

    def before_step(self) -> tuple[Collection[Request], list[Request]]:
        """The decodes that sit this step out, and the requests to preempt."""
        self.planner.now = self.clock()
        self.queue.reorder_some()
        return self.planner.before_step()

    def begin_step(self, start: Start) -> Step | None:
        """None if no prompt is running or waiting. vLLM then needs no more from the policy."""
        parts = self._parts
        prefilling = [request for request in parts.scheduler.running if request.is_prefill_chunk]
        if prefilling or parts.waiting:
            return Step(parts, self.planner, prefilling, start)
        self.planner.on_decodes_alone(start.paused)
        return None

    def end_step(self, step: Step | None, output: object, timed: TimedStep | None) -> None:
        record = step.finish() if step else None
        self.stats.record(record)
        self._parts.waiting.ask_connector()
        self.planner.now = self.clock()
        self.planner.on_scheduled(output, record, timed)

    def step_done(self, timed: TimedStep | None) -> None:
        self.planner.now = self.clock()
        self.planner.on_output(timed)

    def gauges(self) -> dict[str, float]:
        partial = [request for request in self._parts.scheduler.running if request.is_prefill_chunk]
        usual = {"slots_in_use": len(partial), "long_slots_in_use": 0.0}
        return usual | self.planner.gauges(partial)

    def with_no_reason_to_wait(self) -> list[Request]:
        """The requests that vLLM could start, but for those held under --max-cold-wait-s."""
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
        requests = (r for r in self._parts.scheduler.requests.values() if not r.is_finished())
        return {r.request_id: why for r in requests if (why := self.stats.reason_for(r))}

    def _on_queued(self, request: Request) -> None:
        state, now = state_of(request), self.clock()
        if is_new := is_new_prompt(request):
            state.prompt_tokens, state.arrived = request.num_prompt_tokens, now
        self.planner.on_queued(request, is_new, now)
