"""Wraps the scheduler's methods. vLLM's own code runs outside any `try` of ours."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from .engine import Guard

Method = Callable[..., Any]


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
        guard, step = scheduler.prefill_guard, scheduler.prefill_policy
        if guard.control.live or guard.trial or (step and not step.policy):
            guard.between_steps()
            step = scheduler.prefill_policy
        output = method(scheduler, *args, **kwargs)
        if step:
            step.end_step(output)
            if not step.policy:
                guard.between_steps()
        if guard.outcomes:
            guard.count("scheduled", output, step and step.policy)
        if guard.recorder:
            guard.record("scheduled", output)
        return output

    return guarded


def update_from_output(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if step := scheduler.prefill_policy:
            step.call(lambda policy: policy.step_done(scheduler_output))
            if not step.policy:
                scheduler.prefill_guard.between_steps()
        scheduler.prefill_guard.count("step_done", scheduler_output)
        outputs = method(scheduler, scheduler_output, *args, **kwargs)
        scheduler.prefill_guard.record("step_done", scheduler_output)
        return outputs

    return guarded


def free_request(method: Method) -> Method:
    @wraps(method)
    def guarded(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler.prefill_guard.record("finished", request)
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
