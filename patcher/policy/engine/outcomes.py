"""Sets each request's latencies against its targets, under any policy or none."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from ..config import Config
from ..series import PROMPT_LENGTHS
from ..step.in_flight import InFlight
from ..step.policy import PrefillPolicy
from ..targets import is_flex, itl_target_s, tenant_label, tenant_of, ttft_target_s
from ..verdict import retry_after_s
from ..vllm_view.release import Release, Request, Scheduler
from ..vllm_view.state import state_of
from .slow import Prompt, SlowLog, causes_of_waiting

# Nobody collects them when vLLM's own statistics are off.
_MOST_UNREPORTED = 4096
# A deep queue is asked less often why it waits, so that a step pays for about this many prompts.
_ASKED_PER_STEP = 4


class Outcomes:
    def __init__(
        self,
        scheduler: Scheduler,
        config: Config,
        clock: Callable[[], float],
        wall_clock: Callable[[], float],
    ) -> None:
        self._scheduler, self._config = scheduler, config
        self._clock, self._wall_clock = clock, wall_clock
        self._release = Release(scheduler)
        self._log = SlowLog()
        self._totals: Counter[str] = Counter()
        self._ttfts: deque[tuple[str, float]] = deque(maxlen=_MOST_UNREPORTED)
        # By request id: those without a token, and the others with the two times below at theirs.
        self._unanswered: dict[str, Prompt] = {}
        self._decoding: dict[str, tuple[Request, float, float]] = {}
        # When the last output came, and the time that prompts have taken of all steps.
        self._last_output, self._prefill_s = -math.inf, 0.0
        # Of a step's prompts: each one's share of its tokens, and whether it ends there.
        self._steps: InFlight[list[tuple[Prompt, float, bool]]] = InFlight()
        self._next_asking = 0

    def reconfigure(self, config: Config) -> None:
        """Only `adaptive` takes targets. The others are judged by its last, as a baseline."""
        if config.policy == "adaptive":
            self._config = config

    def refused(self, request: Request) -> None:
        series = "too_long" if retry_after_s(request.stop_reason) == math.inf else "refusals"
        self._totals[f"{series}/{_class_of(request)}"] += 1
        if series == "refusals":
            self._count_for_tenant("tenant_refusals", request)

    def arrived(self, request: Request) -> None:
        self._note_end(request.request_id)  # a client may send an id again
        now = self._clock()
        # The API server stamps a request before it tokenizes, and before the step in hand ends.
        arrived = now - max(0.0, self._wall_clock() - request.arrival_time)
        prompt = self._unanswered[request.request_id] = Prompt(request, arrived, now)
        if not self._scheduler.requests:
            prompt.spent["own"] = now - max(arrived, self._last_output)

    def scheduled(self, output: Any, policy: PrefillPolicy | None) -> None:
        for request_id in output.finished_req_ids:
            self._note_end(request_id)
        if not (unanswered := self._unanswered):
            return
        now, tokens, chunks = self._clock(), output.num_scheduled_tokens, []
        for request_id in unanswered.keys() & tokens.keys():
            prompt = unanswered[request_id]
            prompt.waits_for(None, now)
            share = tokens[request_id] / output.total_num_scheduled_tokens
            chunks.append((prompt, share, not prompt.request.is_prefill_chunk))
        if chunks:
            self._steps.start(output, chunks, now)
        self._next_asking = min(self._next_asking - 1, len(unanswered) // _ASKED_PER_STEP)
        if len(chunks) < len(unanswered) and self._next_asking < 0:
            self._next_asking = len(unanswered) // _ASKED_PER_STEP
            cause_of = causes_of_waiting(self._scheduler, self._release, output, policy)
            for request_id, prompt in unanswered.items():
                if request_id not in tokens:
                    prompt.waits_for(cause_of(prompt.request), now)

    def step_done(self, output: object) -> None:
        self._steps.last_done = self._last_output  # Steps without a prompt were not started.
        now = self._last_output = self._clock()
        if not (timed := self._steps.finish(output, now)):
            return
        chunks, _, seconds = timed
        self._prefill_s += seconds * sum([share for _, share, _ in chunks])
        for prompt, share, ends in chunks:
            prompt.spent["own"] += share * seconds
            request = prompt.request
            if ends and self._unanswered.get(request.request_id) is prompt:
                del self._unanswered[request.request_id]
                self._decoding[request.request_id] = (request, now, self._prefill_s)
                self._judge_first_token(prompt, now, is_answered=True)
                length = PROMPT_LENGTHS[bisect_left(PROMPT_LENGTHS, request.num_prompt_tokens)]
                self._ttfts.append((f"{length:g}", now - prompt.queued))

    def take_metrics(self) -> dict[str, float]:
        gains: dict[str, float] = dict(self._totals)
        gains |= {f"ttft_seconds/{length}/{n}": s for n, (length, s) in enumerate(self._ttfts)}
        self._totals.clear()
        self._ttfts.clear()
        return gains

    def _note_end(self, request_id: str) -> None:
        if (prompt := self._unanswered.get(request_id)) and prompt.request.is_finished():
            del self._unanswered[request_id]
            self._judge_first_token(prompt, self._clock(), is_answered=False)
        if decoded := self._decoding.pop(request_id, None):
            request, first, prefill_s = decoded
            if (gaps := request.num_tokens - request.num_prompt_tokens - 1) > 0:
                mean_s = (self._last_output - first) / gaps
                target_s = itl_target_s(request, self._config)
                self._count(request, "itl", mean_s, target_s)
                if mean_s > target_s and self._log.is_due(self._last_output):
                    others_s = (self._prefill_s - prefill_s) / gaps
                    self._log.slow_answer(request, mean_s, target_s, others_s, self._config)

    def _judge_first_token(self, prompt: Prompt, now: float, is_answered: bool) -> None:
        request, seconds = prompt.request, now - prompt.arrived
        prompt.waits_for(None, now)
        limit, limit_s = "target", ttft_target_s(request, self._config)
        # One that leaves sooner might yet have been served in time.
        if is_answered or seconds > limit_s:
            self._count(request, "ttft", seconds, limit_s)
        if limit_s == math.inf and not is_flex(request):
            limit, limit_s = "deadline", state_of(request).wait.deadline - prompt.arrived
        if seconds > limit_s and self._log.is_due(now):
            self._log.slow_prompt(prompt, seconds, limit, limit_s, is_answered, self._config)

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
