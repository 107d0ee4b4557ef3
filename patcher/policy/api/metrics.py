"""Publishes the engine's reports on vLLM's /metrics."""

import itertools
from typing import Any

from ..series import COUNTERS, GAUGES, HISTOGRAMS, PREFIX, Series
from ..step.reasons import Reason

_TTFT_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_REASONS = frozenset(Reason)


class PolicyMetrics:
    """Series appear with the first report, so a server that uses nothing of ours has none."""

    def __init__(self, stat_logger: Any) -> None:
        def create(kind: Any, table: dict[str, Series], **options: Any) -> dict[str, Any]:
            return {
                name: kind(
                    PREFIX + name, text, labelnames=["model_name", "engine", *labels], **options
                )
                for name, (text, labels) in table.items()
            }

        self._model: str = stat_logger.vllm_config.model_config.served_model_name
        self._gauges = create(stat_logger._gauge_cls, GAUGES, multiprocess_mode="mostrecent")
        self._counters = create(stat_logger._counter_cls, COUNTERS)
        self._histograms = create(stat_logger._histogram_cls, HISTOGRAMS, buckets=_TTFT_BUCKETS_S)
        self._engines: set[int] = set()

    def record(self, report: dict[str, float], engine: int) -> None:
        """Gauges come as values, and counters as gains. A reason alone stands for `passed_over`."""
        own = (self._model, str(engine))
        if engine not in self._engines:
            self._engines.add(engine)
            for name, series in COUNTERS.items():
                for values in itertools.product(*series.labels.values()):
                    self._counters[name].labels(*own, *values)
        for key, value in report.items():
            name, *labels = ("passed_over", key) if key in _REASONS else key.split("/")
            if name in self._gauges:
                self._gauges[name].labels(*own, *labels).set(value)
            elif name in self._counters:
                labels = key.split("/", len(COUNTERS[name].labels))[1:] or labels
                self._counters[name].labels(*own, *labels).inc(value)
            else:  # the last part only tells observations apart
                self._histograms[name].labels(*own, *labels[:-1]).observe(value)
