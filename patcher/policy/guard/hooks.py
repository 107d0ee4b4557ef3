"""Wraps the scheduler's methods. vLLM's own code runs outside any `try` of ours."""

from collections import defaultdict
from functools import partial, wraps
from typing import Any

from .engine import Guard
from .faults import Method


def init(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        method(scheduler, *args, **kwargs)
        scheduler.prefill_guard = Guard(scheduler)

    return guarded


def add_request(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        guard = scheduler.prefill_guard
        guard.between_steps()
        if request.request_id not in scheduler.requests and not guard.arrived(request):
            return None
        return method(scheduler, request, *args, **kwargs)

    return guarded


def schedule(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        guard, led = scheduler.prefill_guard, scheduler.prefill_policy
        if guard.control.live or guard.trial or (led and not led.policy):
            guard.between_steps()
        output = method(scheduler, *args, **kwargs)
        if guard.control.is_in_use:
            guard.scheduled(output)
        return output

    return guarded


def update_from_output(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        guard = scheduler.prefill_guard
        step = guard.step_done(scheduler_output) if guard.control.is_in_use else None
        outputs = method(scheduler, scheduler_output, *args, **kwargs)
        if step and guard.recorder:  # Only now have the step's finished requests left.
            guard.record("step_done", step)
        return outputs

    return guarded


def free_request(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler.prefill_guard.finished(request)
        return method(scheduler, request, *args, **kwargs)

    return guarded


def make_stats(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if (stats := method(scheduler, *args, **kwargs)) is not None:
            stats.prefill_policy = scheduler.prefill_guard.take_metrics()
        return stats

    return guarded


def shutdown(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler.prefill_guard.close()
        return method(scheduler, *args, **kwargs)

    return guarded


def before_idling(method: Method) -> Method:
    """An idle engine takes no step, so a changed live profile wakes it and is answered here."""

    @wraps(method)
    def guarded(core: Any, *args: Any, **kwargs: Any) -> Any:
        guard = getattr(core.scheduler, "prefill_guard", None)
        if guard and (live := guard.control.live):
            from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType

            wake_up = (EngineCoreRequestType.WAKEUP, None)
            live.file.on_change = partial(core.input_queue.put_nowait, wake_up)
            if live.has_changed:
                guard.between_steps()
                if stats := core.scheduler.make_stats():
                    core.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))
        return method(core, *args, **kwargs)

    return guarded


def report_refusals(scheduler: Any, outputs: defaultdict[int, list[Any]], output: Any) -> None:
    refused = scheduler.prefill_guard.refused
    for request in refused:
        finish, why = request.get_finished_reason(), request.stop_reason
        outputs[request.client_index].append(
            output(request.request_id, [], finish_reason=finish, stop_reason=why)
        )
    refused.clear()
