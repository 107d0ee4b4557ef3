"""Chat beside another tenant's flood, and tenants that all have a backlog."""

import random
from collections.abc import Iterator
from dataclasses import replace

from patcher.lab.report.text import format_table
from patcher.lab.results import Summary
from patcher.lab.sim.cost import SMOOTH
from patcher.lab.sim.job import Run
from patcher.lab.workload import Request, Trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree

from .runner import Case, Runner, good
from .settings import ADAPTIVE, DEFAULTS, TARGET_MS, policy

SECONDS, CHAT_RATE = 60, 2
Lengths = tuple[int, int]
# How many come at once, and their tokens in and out. None ends within the run.
FLOODS = {
    "short requests": (3000, (300, 1500), (200, 200)),
    "long documents": (100, (20_000, 40_000), (100, 100)),
    "long answers": (1000, (100, 300), (2000, 2000)),
}
TENANTS = policy("adaptive", "tenants", tenant_header="x-tenant")


class _Traffic:
    def __init__(self, seed: int) -> None:
        self.tree, self._rng = PrefixTree(), random.Random(seed)
        self._requests: list[Request] = []

    def add(
        self, tenant: str, at_s: float, prompt: Lengths, output: Lengths, prefix: int = ROOT
    ) -> None:
        tokens, answer = self._rng.randint(*prompt), self._rng.randint(*output)
        name, node = str(len(self._requests)), self.tree.extend(prefix, tokens)
        priority = int(tenant != "chat")  # only stock by priority reads it
        self._requests.append(Request(name, at_s, tokens, answer, priority, node, tenant=tenant))

    def flood(self, tenant: str, kind: str) -> "_Traffic":
        count, prompt, output = FLOODS[kind]
        for _ in range(count):
            self.add(tenant, 0.0, prompt, output)
        return self

    def chat(self) -> "_Traffic":
        at_s = 0.0
        while (at_s := at_s + self._rng.expovariate(CHAT_RATE)) < SECONDS:
            self.add("chat", at_s, (200, 6000), (200, 200))
        return self

    def case(self, limit_s: float | None = SECONDS) -> Case:
        requests = sorted(self._requests, key=lambda request: request.arrival_s)
        trace = Trace("tenants", "built-in", requests, self.tree, time_limit_s=limit_s)
        return Case("", trace, good(TARGET_MS))


def _tokens_per_s(summary: Summary, tenant: str) -> float:
    return summary["tenants"][tenant]["output_tokens_per_s"] or 0.0


def tenants(runner: Runner, seed: int) -> Iterator[str]:
    for table in (_shared_prefixes, _backlogs, _beside_floods):
        yield table(runner, seed)


def _beside_floods(runner: Runner, seed: int) -> str:
    rows = []
    for kind in FLOODS:
        alone = runner.run(_Traffic(seed).flood("flood", kind).case(), [ADAPTIVE])[ADAPTIVE]
        both = _Traffic(seed).flood("flood", kind).chat().case()
        by_priority = replace(both, arguments={"scheduling_policy": "priority"})
        runs = [
            *runner.run(both, [DEFAULTS]).values(),
            *runner.run(by_priority, [DEFAULTS]).values(),
            *runner.run(both, [TENANTS]).values(),
        ]
        cells = (
            f"{ttft['p50'] / 1000:.2f}, {ttft['p95'] / 1000:.2f}, "
            f"{_tokens_per_s(run, 'flood') / _tokens_per_s(alone, 'flood'):.0%}"
            for run in runs
            for ttft in [run["tenants"]["chat"]["ttft_ms"]]
        )
        rows.append([kind, *cells])
    title = "Chat's median and p95 TTFT in s, flood's output of that alone"
    return format_table([title, "stock", "stock by priority", "tenants"], rows)


def _backlogs(runner: Runner, seed: int) -> str:
    """Work is reckoned from the true cost model, and not from the policy's own charges."""
    rows = []
    for first, second, weight in (
        ("short requests", "short requests", 3),
        ("short requests", "long documents", 1),
        ("long documents", "long answers", 3),
    ):
        case = _Traffic(seed).flood("a", first).flood("b", second).case(2 * SECONDS)
        setting = policy("adaptive", tenant_header="x-tenant", tenant_weights=f"a={weight}")
        [share] = runner.read([case.job(setting)], _share_of_a, "share of a")
        rows.append([f"{first} : {second}", f"{weight / (weight + 1):.1%}", f"{share:.1%}"])
    return format_table(["Two backlogs", "The first's weight", "Its share of the work"], rows)


def _share_of_a(run: Run) -> float:
    cost, work_s = SMOOTH.cost, {"a": 0.0, "b": 0.0}
    budget = SMOOTH.default_budget
    per_token_s = cost.layers_seconds(budget, 1) / budget
    for result in run.results:
        if result.output_tokens:
            prompt, output = result.prompt_tokens, result.output_tokens
            attention_ns = cost.per_attention_pair_ns * prompt**2 / 2
            context_ns = cost.per_cached_token_ns * output * (prompt + output / 2)
            work_s[result.tenant] += per_token_s * (prompt + output)
            work_s[result.tenant] += (attention_ns + context_ns) / 1e9
    return work_s["a"] / sum(work_s.values())


def _shared_prefixes(runner: Runner, seed: int) -> str:
    rows = []
    for count in (4, 40):
        traffic = _Traffic(seed)
        for tenant in map(str, range(count)):
            document = traffic.tree.extend(ROOT, 20_000)
            for _ in range(400 // count):
                traffic.add(tenant, 0.0, (20_100, 20_600), (20, 60), document)
        without, shared = runner.run(traffic.case(None), [ADAPTIVE, TENANTS]).values()
        rows.append([str(count), f"{without['total_time_s'] / shared['total_time_s']:.1%}"])
    return format_table(["Tenants with a 20,000-token prefix each", "Throughput kept"], rows)
