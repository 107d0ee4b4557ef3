"""What the API server calls. A failure here costs one request its targets, and no more."""

import contextlib
import inspect
from collections.abc import Mapping
from functools import wraps
from typing import Any

from ..server import api_targets
from ..server.api_verdict import DECIDED_BY
from ..server.metrics import PolicyMetrics
from . import gate
from .faults import Faults
from .hooks import Method

faults = Faults()


def gather_targets(body: Any, headers: Mapping[str, str]) -> None:
    try:
        api_targets.gather_targets(body, headers)
    except api_targets.BadTarget as bad:
        from vllm.exceptions import VLLMValidationError

        raise VLLMValidationError(str(bad), parameter=bad.name) from None
    except Exception as error:
        faults.note("front_end", error)


def install(app: Any) -> None:
    try:
        # Programs that embed vLLM build their own arguments.
        if any(getattr(app.state.args, k, None) for k in ("shed_late", "prefill_live_profile")):
            gate.install(app, faults)
    except Exception as error:
        faults.note("front_end", error)


def never_refuse() -> None:
    """For a request that is answered before the engine has seen it."""
    if exchange := gate.current.get():
        exchange.decided.set()


def mark(request: Any) -> None:
    """Tells the engine which request decides for this one."""
    exchange, params = gate.current.get(), getattr(request, "sampling_params", None)
    if exchange is None or params is None:
        return
    try:
        decided_by = exchange.join(request)
    except Exception as error:
        # Nobody decides for it, so it is never refused.
        decided_by = ""
        exchange.decided.set()
        faults.note("front_end", error)
    params.extra_args = (params.extra_args or {}) | {DECIDED_BY: decided_by}


async def take_verdict(message: Any, output_processor: Any, engine_core: Any) -> bool:
    """Acts on a message from the engine if it is a verdict, and says whether it was."""
    if len(message.outputs) != 1:
        return False
    (output,) = message.outputs
    if output.finish_reason is not None or not isinstance(output.stop_reason, str):
        return False
    if exchange := gate.undecided.pop(output.request_id, None):
        try:
            await exchange.settle(output.stop_reason, output_processor, engine_core)
        except Exception as error:
            exchange.decided.set()
            faults.note("front_end", error)
    return True


def logger_init(method: Method) -> Method:
    @wraps(method)
    def guarded(stat_logger: Any, *args: Any, **kwargs: Any) -> None:
        method(stat_logger, *args, **kwargs)
        stat_logger.prefill_metrics = None
        try:
            stat_logger.prefill_metrics = PolicyMetrics(stat_logger)
        except Exception as error:
            faults.note("metrics", error)

    return guarded


def logger_record(method: Method) -> Method:
    signature = inspect.signature(method)

    @wraps(method)
    def guarded(stat_logger: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(stat_logger, *args, **kwargs)
        if metrics := stat_logger.prefill_metrics:
            engine = 0
            try:
                given = signature.bind(stat_logger, *args, **kwargs).arguments
                engine, stats = given.get("engine_idx", 0), given["scheduler_stats"]
                if stats and stats.prefill_policy:
                    metrics.record(stats.prefill_policy, engine)
                if faults:
                    metrics.record(faults.take_metrics(), engine)
            except Exception as error:
                stat_logger.prefill_metrics = None
                faults.note("metrics", error)
                with contextlib.suppress(Exception):
                    metrics.record(faults.take_metrics(), engine)
        return result

    return guarded
