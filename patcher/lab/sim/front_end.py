"""The time that requests spend outside the engine."""

from bisect import bisect_right

from patcher.lab.sim.cost import CostModel
from patcher.lab.workload.trace import Request


class FrontEnd:
    """One event loop: it prepares prompts in turn, and streams no tokens while it does."""

    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._starts_s: list[float] = []
        self._ready_s: list[float] = []  # When the scheduler sees each request.

    def receive(self, request: Request) -> float:
        """Takes requests in order of arrival, and returns when the scheduler sees each."""
        cost = self._cost
        free_s = self._ready_s[-1] if self._ready_s else 0.0
        start_s = max(free_s, request.arrival_s + cost.request_latency_ms / 1e3)
        self._starts_s.append(start_s)
        self._ready_s.append(start_s + cost.front_end_per_token_us * request.prompt_tokens / 1e6)
        return self._ready_s[-1]

    def delivery_s(self, sampled_s: float) -> float:
        """When the client gets a token: after the prompt in hand, and before the next."""
        in_hand = bisect_right(self._starts_s, sampled_s) - 1
        return sampled_s if in_hand < 0 else max(sampled_s, self._ready_s[in_hand])
