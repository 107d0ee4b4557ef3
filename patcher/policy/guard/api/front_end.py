"""What the API server calls. A failure here costs one request its targets, and no more."""

import contextlib
import inspect
from functools import wraps
from typing import Any

from starlette.middleware import Middleware

from ...api.metrics import PolicyMetrics
from ...config import is_in_use
from ...verdict import DECIDED_BY
from ..faults import Faults, Method
from . import gate, reader
from .drain import Drain

faults = Faults()


def install_drain(app: Any) -> None:
    _install(app, Drain)


def install_reader(app: Any) -> None:
    # A body is buffered only if a policy or the recorder could use what it asks for. A program that
    # embeds vLLM and builds its own arguments may not say, and then it is.
    knobs = _argument(app, "__dict__") or {}
    reads_bodies = "prefill_policy" not in knobs or is_in_use(knobs)
    _install(app, reader.Reader, _argument(app, "tenant_header"), reads_bodies, faults)


def install_gate(app: Any) -> None:
    may_refuse = bool(_argument(app, "shed_late") or _argument(app, "prefill_live_profile"))
    if may_refuse or _argument(app, "prefill_policy") == "adaptive":
        _install(app, gate.Gate, may_refuse, faults)


def _argument(app: Any, name: str) -> Any:
    # Programs that embed vLLM build their own arguments.
    return getattr(getattr(app.state, "args", None), name, None)


def _install(app: Any, middleware: Any, *arguments: object) -> None:
    try:
        # Innermost, so that vLLM's other middleware and its HTTP metrics see the real status.
        app.user_middleware.append(Middleware(middleware, *arguments))
    except Exception as error:
        faults.note("front_end", error)


def stamp(vllm_config: Any, prompt: Any, params: Any) -> None:
    # A ready-made engine request can stand for the prompt, and has parameters of its own.
    params = getattr(prompt, "sampling_params", params)
    reader.stamp(params, bool(vllm_config.scheduler_config.tenant_header))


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
