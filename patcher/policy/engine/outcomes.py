"""Sets each request's latencies against its targets, under any policy or none."""

import math
from bisect import bisect_left
from collections import Counter, deque

from ..config import Config
from ..series import PROMPT_LENGTHS
from ..targets import asked, is_flex, itl_target_s, tenant_label, tenant_of, ttft_target_s
from ..timeline import Timeline
from ..verdict import retry_after_s
from ..vllm_view.release import Request
from ..vllm_view.state import state_of
from .slow import SlowLog

# TTFTs kept for the histogram. Nobody collects them when vLLM's own statistics are off.
_MOST_UNREPORTED = 4096


class Outcomes:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._log = SlowLog()
        self._totals: Counter[str] = Counter()
        self._ttfts: deque[tuple[str, float]] = deque(maxlen=_MOST_UNREPORTED)

    def reconfigure(self, config: Config) -> None:
        """Only `adaptive` takes targets. The others are judged by its last, as a baseline."""
        if config.policy == "adaptive":
            self._config = config

    def answered(self, timeline: Timeline, now: float) -> None:
        """It has got its first token."""
        self._judge_ttft(timeline, now)
        length = PROMPT_LENGTHS[bisect_left(PROMPT_LENGTHS, timeline.request.num_prompt_tokens)]
        self._ttfts.append((f"{length:g}", now - timeline.queued))

    def refused(self, request: Request) -> None:
        series = "too_long" if retry_after_s(request.stop_reason) == math.inf else "refusals"
        self._totals[f"{series}/{_class_of(request)}"] += 1
        if series == "refusals":
            self._count_for_tenant("tenant_refusals", request)

    def finished(
        self, timeline: Timeline, now: float, last_output: float, prefill_s: float
    ) -> None:
        """`prefill_s` is the time that prompts have taken of all steps so far."""
        request = timeline.request
        if timeline.first_token is None:
            self._judge_ttft(timeline, now)
        elif (gaps := timeline.pauses) > 0:
            mean_s = (last_output - timeline.first_token) / gaps
            target_s = itl_target_s(asked(request), self._config)
            self._count(request, "itl", mean_s, target_s)
            if mean_s > target_s and self._log.is_due(now):
                others_s = (prefill_s - timeline.prefill_s) / gaps
                self._log.slow_answer(request, mean_s, target_s, others_s, self._config)

    def take_metrics(self) -> dict[str, float]:
        gains: dict[str, float] = dict(self._totals)
        gains |= {f"ttft_seconds/{length}/{n}": s for n, (length, s) in enumerate(self._ttfts)}
        self._totals.clear()
        self._ttfts.clear()
        return gains

    def _judge_ttft(self, timeline: Timeline, now: float) -> None:
        request, seconds = timeline.request, now - timeline.arrived
        limit, limit_s = "target", ttft_target_s(request, self._config)
        # One that leaves before its target might yet have been served in time.
        if timeline.first_token is not None or seconds > limit_s:
            self._count(request, "ttft", seconds, limit_s)
        if limit_s == math.inf and not is_flex(request):
            limit, limit_s = "deadline", state_of(request).wait.deadline - timeline.arrived
        if seconds > limit_s and self._log.is_due(now):
            self._log.slow_prompt(timeline, seconds, limit, limit_s, self._config)

    def _count(self, request: Request, target: str, seconds: float, target_s: float) -> None:
        if target_s < math.inf:
            outcome = "met" if seconds <= target_s else "missed"
            self._totals[f"targets/{_class_of(request)}/{target}/{outcome}"] += 1
            self._count_for_tenant(f"tenant_targets/{target}/{outcome}", request)

    def _count_for_tenant(self, series: str, request: Request) -> None:
        if self._config.tenant_header:
            self._totals[f"{series}/{tenant_label(tenant_of(request), self._config)}"] += 1


def _class_of(request: Request) -> str:
    return "flex" if is_flex(request) else "default"
