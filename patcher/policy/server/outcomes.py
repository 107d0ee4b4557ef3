"""Each request's latencies as the engine sees them, set against its targets."""

import math
from bisect import bisect_left
from collections import Counter, deque
from typing import Any

from ..vllm_view.release import Request
from ..config import Config
from .metrics import PROMPT_LENGTHS
from ..vllm_view.state import state_of
from ..step.stats import StepRecord
from ..features.targets import is_flex, itl_target_s, ttft_target_s

# Nobody collects them when vLLM's own statistics are off.
_MOST_UNREPORTED = 4096


class Outcomes:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.totals: Counter[str] = Counter()
        self._ttfts: deque[tuple[str, float]] = deque(maxlen=_MOST_UNREPORTED)
        # By request id: the step that ends its prompt, and later when that step's output came.
        self._awaited: dict[str, tuple[Request, object]] = {}
        self._decoding: dict[str, tuple[Request, float]] = {}
        self._last_output = 0.0

    def on_scheduled(self, output: Any, step: StepRecord | None) -> None:
        for request_id in output.finished_req_ids:
            self._awaited.pop(request_id, None)
            if decoded := self._decoding.pop(request_id, None):
                request, first = decoded
                if (gaps := request.num_tokens - request.num_prompt_tokens - 1) > 0:
                    mean_s = (self._last_output - first) / gaps
                    self._judge(request, "itl", mean_s, itl_target_s(request, self.config))
        for request, _, _ in step.chunks if step else ():
            if not request.is_prefill_chunk and request.num_tokens == request.num_prompt_tokens:
                self._awaited[request.request_id] = (request, output)

    def on_output(self, output: object, now: float) -> None:
        self._last_output = now
        for request in [r for r, step in self._awaited.values() if step is output]:
            del self._awaited[request.request_id]
            if request.sampling_params is not None:
                self._decoding[request.request_id] = (request, now)
            seconds = now - state_of(request).arrived
            self._judge(request, "ttft", seconds, ttft_target_s(request, self.config))
            length = PROMPT_LENGTHS[bisect_left(PROMPT_LENGTHS, request.num_prompt_tokens)]
            self._ttfts.append((f"{length:g}", seconds))

    def take_ttfts(self) -> dict[str, float]:
        ttfts = {f"ttft_seconds/{length}/{n}": s for n, (length, s) in enumerate(self._ttfts)}
        self._ttfts.clear()
        return ttfts

    def _judge(self, request: Request, target: str, seconds: float, target_s: float) -> None:
        if target_s < math.inf:
            outcome = "met" if seconds <= target_s else "missed"
            self.totals[f"targets/{class_of(request)}/{target}/{outcome}"] += 1


def class_of(request: Request) -> str:
    return "flex" if is_flex(request) else "default"
