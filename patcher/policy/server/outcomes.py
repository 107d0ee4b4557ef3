"""Sets each request's latencies, as the engine sees them, against its targets."""

import math
from bisect import bisect_left
from collections import Counter, deque
from typing import Any

from ..features.targets import is_flex, itl_target_s, ttft_target_s
from ..step.policy import PrefillPolicy
from ..step.stats import StepRecord
from ..vllm_view.release import Request
from ..vllm_view.state import state_of
from .metrics import PROMPT_LENGTHS

# Nobody collects them when vLLM's own statistics are off.
_MOST_UNREPORTED = 4096


class WithOutcomes(PrefillPolicy):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._totals: Counter[str] = Counter()
        self._ttfts: deque[tuple[str, float]] = deque(maxlen=_MOST_UNREPORTED)
        # By request id: those without a token, and when the others had their first.
        self._unanswered: dict[str, Request] = {}
        self._decoding: dict[str, tuple[Request, float]] = {}
        # The steps in flight that end a prompt.
        self._ending: deque[tuple[object, Request]] = deque()
        self._last_output = 0.0

    def refusal(self, request: Request) -> float | None:
        if (seconds := super().refusal(request)) is not None:
            self._totals[f"refusals/{_class_of(request)}"] += 1
        return seconds

    def end_step(self, output: Any) -> StepRecord | None:
        step = super().end_step(output)
        for request_id in output.finished_req_ids:
            self._note_end(request_id)
        for request, _, _ in step.chunks if step else ():
            if not request.is_prefill_chunk:
                self._ending.append((output, request))
        return step

    def step_done(self, output: object) -> None:
        super().step_done(output)
        now = self._last_output = self.planner.now
        while any(step is output for step, _ in self._ending):
            request = self._ending.popleft()[1]
            if self._unanswered.get(request.request_id) is request:
                del self._unanswered[request.request_id]
                self._decoding[request.request_id] = (request, now)
                seconds = now - state_of(request).arrived
                self._judge(request, "ttft", seconds, ttft_target_s(request, self.planner.config))
                length = PROMPT_LENGTHS[bisect_left(PROMPT_LENGTHS, request.num_prompt_tokens)]
                self._ttfts.append((f"{length:g}", seconds))

    def take_gains(self) -> dict[str, float]:
        gains = super().take_gains() | self._totals
        gains |= {f"ttft_seconds/{length}/{n}": s for n, (length, s) in enumerate(self._ttfts)}
        self._totals.clear()
        self._ttfts.clear()
        return gains

    def _on_queued(self, request: Request) -> None:
        if not state_of(request).is_known and request.num_tokens == request.num_prompt_tokens:
            self._note_end(request.request_id)  # a client may send an id again
            self._unanswered[request.request_id] = request
        super()._on_queued(request)

    def _note_end(self, request_id: str) -> None:
        config = self.planner.config
        if (request := self._unanswered.get(request_id)) and request.is_finished():
            del self._unanswered[request_id]
            # One that leaves sooner might yet have been served in time.
            if (waited_s := self.clock() - state_of(request).arrived) > ttft_target_s(
                request, config
            ):
                self._judge(request, "ttft", waited_s, 0.0)
        if decoded := self._decoding.pop(request_id, None):
            request, first = decoded
            if (gaps := request.num_tokens - request.num_prompt_tokens - 1) > 0:
                mean_s = (self._last_output - first) / gaps
                self._judge(request, "itl", mean_s, itl_target_s(request, config))

    def _judge(self, request: Request, target: str, seconds: float, target_s: float) -> None:
        if target_s < math.inf:
            outcome = "met" if seconds <= target_s else "missed"
            self._totals[f"targets/{_class_of(request)}/{target}/{outcome}"] += 1


def _class_of(request: Request) -> str:
    return "flex" if is_flex(request) else "default"
