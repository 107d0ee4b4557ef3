"""Carries the policy's counters from the scheduler to /metrics, through four files.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/v1/metrics/loggers.py
"""

from patcher.rewrite.edits import (
    IMPORT_FRONT_END,
    IMPORT_HOOKS,
    SCHEDULER,
    STAT_LOGGERS,
    STATS,
    Action,
    Contains,
    Edit,
    Rule,
    wrap,
)

FEATURE = "metrics"
MAKE_STATS = "Scheduler.make_stats"
BEFORE_IDLING = "EngineCoreProc._notify_idle_state_callbacks"
LOGGER_INIT = "PrometheusStatLogger.__init__"
LOGGER_RECORD = "PrometheusStatLogger.record"

FIELD = Rule(
    name="metrics-field",
    feature=FEATURE,
    file=STATS,
    edits=(
        Edit(
            Action.APPEND, "SchedulerStats", code="prefill_policy: dict[str, float] | None = None"
        ),
    ),
)

REPORT = Rule(
    name="metrics-report",
    feature=FEATURE,
    file=SCHEDULER,
    edits=(wrap(MAKE_STATS, "prefill_hooks.make_stats"),),
    needs=(Contains(MAKE_STATS, "SchedulerStats(...)"),),
)

IDLE = Rule(
    name="metrics-idle",
    feature=FEATURE,
    file="v1/engine/core.py",
    edits=(IMPORT_HOOKS, wrap(BEFORE_IDLING, "prefill_hooks.before_idling")),
    needs=(
        Contains("EngineCoreProc._process_input_queue", "self._notify_idle_state_callbacks()"),
        Contains("EngineCoreProc._handle_client_request", "EngineCoreRequestType.WAKEUP"),
        Contains("EngineCoreProc._process_input_queue", "self.input_queue.get(...)"),
        Contains("EngineCoreProc._process_engine_step", "self.output_queue.put_nowait(...)"),
    ),
)

EXPORT = Rule(
    name="metrics-export",
    feature=FEATURE,
    file=STAT_LOGGERS,
    edits=(
        IMPORT_FRONT_END,
        wrap(LOGGER_INIT, "prefill_front_end.logger_init"),
        wrap(LOGGER_RECORD, "prefill_front_end.logger_record"),
    ),
    needs=(
        Contains(LOGGER_INIT, "self._gauge_cls"),
        Contains(LOGGER_INIT, "self._counter_cls"),
        Contains(LOGGER_INIT, "self._histogram_cls"),
        Contains(LOGGER_INIT, "self.vllm_config = vllm_config"),
        Contains(LOGGER_RECORD, "scheduler_stats"),
        Contains(LOGGER_RECORD, "engine_idx"),
    ),
)
