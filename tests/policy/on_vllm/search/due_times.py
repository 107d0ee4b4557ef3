"""When each prompt is due under `adaptive`, as far as the true cost model can say.

The policy prices work by what it has learned. So a prompt surely goes before another only if it
does at every price that the policy could hold.
"""

import math
from itertools import product

# The policy's constants, stated again so that a change to one is noticed.
AGEING, PATIENCE_S, PATIENCE, BEHIND, MOST_BACKLOGS = 30, 1.0, 10, 1.5, 2.5
FIRST_GUESS_S = 25e-6
# How deep in a prompt attention may seem to double what a token costs.
DEPTHS = (2**9, 2**12, math.inf)


def is_interrupted(request):
    """A preemption cut its answer off, which puts it before all that arrived later."""
    return request.num_tokens > request.num_prompt_tokens


def work(start, end, depth):
    return max(1, end - start) * (1 + (start + end) / 2 / depth)


class DueTimes:
    def __init__(self, scenario, step):
        self._scenario, self._step = scenario, step
        true_s = scenario.cost.step_seconds([scenario.budget], [0]) / scenario.budget
        self._prices = list(product((FIRST_GUESS_S, true_s / 3, true_s, 3 * true_s), DEPTHS))
        # The lengths of the prompts that were in hand when each arrived.
        self._behind = {}
        # The most tokens that had been in hand by then.
        self._peak = {}

    def note_arrivals(self):
        prompts = self._step.prompts
        for request in prompts.keys() - self._behind.keys():
            self._behind[request] = [r.num_tokens for r in prompts if r is not request]
            in_hand = sum(r.num_tokens for r in prompts)
            self._peak[request] = max([in_hand, *self._peak.values()])

    def goes_first(self, request, other):
        return all(self._latest(request, *at) < self._earliest(other, *at) for at in self._prices)

    def is_overdue_on_arrival_of(self, request, other):
        arrived_s = self._step.arrived_s[other]
        return all(self._latest(request, *at, ageing=math.inf) < arrived_s for at in self._prices)

    def may_be_overdue(self, request):
        patience_s = min(PATIENCE_S, self._scenario.cold_wait_s or math.inf)
        asks = self._scenario.arrivals[int(request.request_id)].ttft_ms
        waited_s = self._step.now - self._step.arrived_s[request]
        return waited_s >= patience_s or is_interrupted(request) or bool(asks)

    def _latest(self, request, per_token, depth, ageing=AGEING):
        arrived_s = self._step.arrived_s[request]
        if self._scenario.cold_wait_s:
            return arrived_s + self._scenario.cold_wait_s
        whole_s, left_s = (
            per_token * work(start, request.num_tokens, depth)
            for start in (0, self._step.least_hit[request])
        )
        # A hit can make any of them the shorter. Sizes are compared by their power of two.
        ahead_s = sum(
            min(per_token * work(0, n, depth), 4 * whole_s) for n in self._behind[request]
        )
        peak_s = per_token * work(0, self._peak[request], depth)
        patience_s = min(BEHIND * ahead_s + PATIENCE * whole_s, MOST_BACKLOGS * peak_s)
        return arrived_s + min(BEHIND * ahead_s + ageing * left_s, PATIENCE_S + patience_s)

    def _earliest(self, request, per_token, depth):
        step = self._step
        start = max(step.starts.get(request, 0), step.prompts[request], step.most_hit[request])
        left_s = per_token * work(start, request.num_tokens, depth) * (not is_interrupted(request))
        wait_s = min(AGEING * left_s, PATIENCE_S + MOST_BACKLOGS * left_s)
        return step.arrived_s[request] + min(wait_s, self._scenario.cold_wait_s or wait_s)
