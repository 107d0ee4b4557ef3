"""The rule of tenants: those that have a backlog get the machine in proportion to their weights."""

from collections import Counter
from itertools import combinations

from vllm._prefill.values import weights_by_name

from .referee import Referee

# The policy's constants, stated again so that a change to one is noticed.
MOST_OWED_S, LOOK_AHEAD = 1.0, 2
# The policy charges by the price that it has learned, and the referee by the true one.
PRICE_ERROR = 0.1


class TenantReferee(Referee):
    """The usual order holds only within a tenant, so it is not judged here."""

    def __init__(self, scenario, server, tally):
        super().__init__(scenario, server, tally, "adaptive")
        self.weights = weights_by_name(scenario.tenant_weights)
        self.longest_s = scenario.cost.alone_seconds(max(a.length for a in scenario.arrivals))
        # For each pair of tenants, the work that each has had since both have had a backlog.
        self.served = {}

    def check_policy(self):
        step = self.step
        usual = (r for r in step.waiting if self.rank(r) == (False, 0) and not self.may_be_held(r))
        backlogged = sorted({self.tenant(request) for request in usual})
        self.served = {p: self.served.get(p, Counter()) for p in combinations(backlogged, 2)}
        for pair, served in self.served.items():
            for request, tokens in step.tokens.items():
                if self.rank(request) == (False, 0):
                    share = tokens / sum(step.tokens.values())
                    served[self.tenant(request)] += share * step.seconds
            weights = [self.weights.get(tenant, 1) for tenant in pair]
            less, more = sorted(served[t] / w for t, w in zip(pair, weights, strict=True))
            ahead_s = (MOST_OWED_S + (1 + LOOK_AHEAD) * self.longest_s) / min(weights)
            self.require(more - less <= ahead_s + PRICE_ERROR * more, "shares: not by weight")

    def tenant(self, request):
        return self.arrival(request).tenant or ""
