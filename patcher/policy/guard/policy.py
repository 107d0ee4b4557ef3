"""What `schedule()` calls under a policy, in the order of one step.

When the policy fails, the rest of the step admits nobody and cuts no chunk, which is valid
wherever vLLM stands. Between steps, the queue then goes back to vLLM.
"""

from collections.abc import Callable, Collection, Iterator
from operator import methodcaller
from typing import Any

from ..step.policy import PrefillPolicy
from ..step.step import Start, Step
from ..timeline import TimedStep
from ..vllm_view.release import Request, Scheduler
from .faults import Faults
from .queue import GuardedQueue
from .stall import Stalled, StallWatch


class GuardedPolicy:
    def __init__(self, scheduler: Scheduler, policy: PrefillPolicy, faults: Faults) -> None:
        # None once it has failed.
        self.policy: PrefillPolicy | None = policy
        # The decodes that sit this step out.
        self.paused: Collection[Request] = ()
        self._scheduler = scheduler
        self._faults = faults
        self._watch = StallWatch(scheduler)
        # Inside `schedule()`, if the step has prompts and the policy has not failed.
        self._step: Step | None = None
        # After a stall, one step is stock's: who may start in it, and who is yet to be offered.
        self._for_stock: set[Request] | None = None
        self._stock_offers: Iterator[Request] = iter(())
        self._passed_over: list[tuple[Any, Request]] = []
        self._other_queues = [
            queue
            for queue in vars(scheduler).values()
            if type(queue) is type(scheduler.waiting) and queue is not scheduler.waiting
        ]
        self._stock_queue = self._swap_queue(None)
        self._queue = GuardedQueue(self._tell_queue, self._stock_queue)
        self._swap_queue(self._queue)
        self.call(lambda policy: policy.take_over(self._other_queues))
        self._take_in()

    def call(self, action: Callable[[PrefillPolicy], Any]) -> Any:
        """None if the policy fails, or has."""
        try:
            return action(self.policy) if self.policy else None
        except Exception as error:
            return self._fail(error)

    def begin_step(self, budget: int, throttled: bool, scheduled: dict[str, int]) -> list[Request]:
        """Returns the requests that it has preempted. vLLM admits nobody in such a step."""
        if self._for_stock is not None and not self._watch.is_unchanged():
            self._for_stock = None
        self._take_in()
        preempted: list[Request] = []
        if (policy := self.policy) and self._for_stock is None:
            try:
                paused, victims = policy.before_step()
                for request in victims:
                    self._preempt(request, policy.clock())
                    preempted.append(request)
                if self.policy:  # It may have failed as the victims joined its queue.
                    start = Start(budget, throttled, bool(preempted), paused, scheduled)
                    self._step, self.paused = policy.begin_step(start), paused
            except Exception as error:
                self._fail(error)
        return preempted

    def running_chunk(self, request: Request, most: int) -> int:
        if not request.is_prefill_chunk:
            return 0 if request in self.paused else most
        try:
            if self._step:
                return _within(0, self._step.running_chunk(request, most), most)
        except Exception as error:
            self._fail(error)
        return most

    def offer_next(self) -> bool:
        """Puts the next admission at the head of the queue. False ends admission."""
        queue, offer = self._queue, None
        try:
            if self._step:
                offer = self._step.next_offer()
                if offer and offer not in queue:
                    raise LookupError("the request on offer is not waiting")
            elif self._for_stock:
                offer = next(filter(queue.__contains__, self._stock_offers), None)
        except Exception as error:
            self._fail(error)
        queue.offer = offer if self.policy else None
        # vLLM visits its other queues first.
        queue.is_offering = bool(self.policy and (offer or any(self._other_queues)))
        return queue.is_offering

    def first_chunk(self, request: Request, computed: int, most: int) -> int:
        try:
            if self._step:
                return _within(1, self._step.first_chunk(request, computed, most), most)
        except Exception as error:
            self._fail(error)
        return most

    def admits(self, queue: Any, request: Request, computed: int, tokens: int) -> bool:
        """vLLM has made its own cuts, and is about to allocate for the head of that queue."""
        try:
            if self._step and self._step.admits(request, computed, tokens):
                return True
        except Exception as error:
            self._fail(error)
        if self._for_stock and request in self._for_stock:
            return True
        self._passed_over.append((queue, queue.pop_request()))
        return False

    def end_step(self, output: Any, timed: TimedStep | None) -> None:
        step, self._step, self.paused = self._step, None, ()
        self._queue.is_offering, self._queue.offer = False, None
        while self._passed_over:
            queue, request = self._passed_over.pop()
            queue.prepend_requests([request])
        was_stocks, self._for_stock = self._for_stock is not None, None
        if was_stocks:
            self._stock_offers = iter(())
        if not (policy := self.policy):
            return
        try:
            if not output.total_num_scheduled_tokens:
                self._watch_for_stall(policy)
            elif was_stocks:
                raise Stalled
            else:
                self._watch.empty_steps = 0
            policy.end_step(step, output, timed)
        except Exception as error:
            self._fail(error)

    def hand_back(self) -> None:
        """Between steps, when vLLM's own records say who is waiting."""
        scheduler = self._scheduler
        queues = (scheduler.running, self._stock_queue, *self._other_queues)
        elsewhere = {request for queue in queues for request in queue}
        ours = [r for r in scheduler.requests.values() if not (r in elsewhere or r.is_finished())]
        # In front of any that the policy has yet to take in.
        ours.sort(key=lambda request: not request.num_preemptions)
        for request in reversed(ours):
            self._stock_queue.prepend_request(request)
        self._swap_queue(self._stock_queue)
        # Stock serves `running` in order, and would give a prefill the decodes' tokens.
        scheduler.running.sort(key=lambda request: request.is_prefill_chunk)

    def _take_in(self) -> None:
        for request in self._queue.take_in():
            self.call(methodcaller("take_in", request))

    def _watch_for_stall(self, policy: PrefillPolicy) -> None:
        if self._watch.is_due(policy.clock()) and (ready := policy.with_no_reason_to_wait()):
            self._for_stock, self._stock_offers = set(ready), iter(ready)

    def _preempt(self, request: Request, now: float) -> None:
        scheduler = self._scheduler
        place = scheduler.running.index(request)
        drops = getattr(scheduler, "requires_kv_delivery", False)
        scheduler._preempt_request(request, now, **{"drop_stale_output": True} if drops else {})
        del scheduler.running[place]

    def _tell_queue(self, change: str, requests: object) -> None:
        try:
            if self.policy:
                getattr(self.policy.queue, change)(requests)
        except Exception as error:
            self._fail(error)

    def _swap_queue(self, queue: Any) -> Any:
        scheduler = self._scheduler
        if hasattr(scheduler.waiting, "_queue"):  # a wrapper that tallies the queue for logging
            previous, scheduler.waiting._queue = scheduler.waiting._queue, queue
        else:
            previous, scheduler.waiting = scheduler.waiting, queue
        return previous

    def _fail(self, error: Exception) -> None:
        was_running, self.policy, self._step = self.policy, None, None
        self.paused = ()
        if was_running or self._faults.is_strict:
            self._faults.note("stall" if isinstance(error, Stalled) else "policy", error)


def _within(least: int, tokens: int, most: int) -> int:
    if type(tokens) is not int or not (least <= tokens <= most or tokens == most):
        raise ValueError("the chunk's size is out of range")
    return tokens
