"""Rule GPUs out by the bounds, search the rest in the simulator, and rank what holds."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import permutations
from math import floor

from patcher.lab.results import Summary, Targets
from patcher.lab.results.plan import Option, Plan
from patcher.lab.results.summarise import summarise
from patcher.lab.results.summary import DEFAULT_SHORT_TOKENS
from patcher.lab.sim.cost import Machine
from patcher.lab.sim.estimate.accuracy import TPOT_ERROR, TTFT_ERROR
from patcher.lab.sim.job import Run
from patcher.lab.sim.planning.bounds import Bounds
from patcher.lab.sim.planning.search import HOLDS, FleetSearch, Grade, Layout, Replica
from patcher.lab.sim.planning.settings import (
    Setting,
    candidate_for,
    first_and_changes,
    needless_changes,
)
from patcher.lab.sim.pool import SettingRefused
from patcher.lab.sim.simulator import Simulator
from patcher.lab.sim.tuning.candidate import Candidate
from patcher.lab.sim.tuning.merit import AS_GOOD
from patcher.lab.sim.tuning.trials import Conditions, Problem
from patcher.lab.workload import Trace
from patcher.rewrite.releases import TESTED_RELEASES

POLICIES = ("adaptive", "stock")
SLOWDOWN = 1 + max(TPOT_ERROR, TTFT_ERROR)
# A policy could hold the share by leaving its longest prompts until the trace has ended.
_DRAIN_SHARE = 0.1
_BLOCKS_PER_PROMPT = 16


@dataclass(frozen=True)
class Question:
    trace: Trace
    targets: Targets
    share: float
    replicas: Sequence[Replica]
    most_gpus: int
    host_gib_per_gpu: float
    prices: Mapping[str, float] = field(default_factory=dict)
    engine_options: Mapping[str, object] = field(default_factory=dict)
    short_tokens: int = DEFAULT_SHORT_TOKENS
    vllm: str = TESTED_RELEASES[-1]


class Planner:
    def __init__(self, question: Question) -> None:
        self._question, self._bounds = question, Bounds(question.trace)
        self._problem = cache(self._new_problem)
        self._found: dict[tuple[str, str, bool], tuple[Option, Layout]] = {}
        self._grades: dict[object, Grade] = {}
        self._simulations = 0
        self.ruled_out: list[str] = []
        # By GPU, and whether the KV cache is narrowed to fp8.
        self.replicas: dict[tuple[str, bool], list[Replica]] = {}
        for key in dict.fromkeys((each.gpu, each.fp8) for each in question.replicas):
            kept, reason = self._prune([r for r in question.replicas if (r.gpu, r.fp8) == key])
            if kept:
                self.replicas[key] = kept
            elif not key[1]:
                self.ruled_out.append(f"{key[0]}: {reason}")

    def plan(self, simulator: Simulator, progress: Callable[[], object] = lambda: None) -> Plan:
        """Ctrl-C gives the best so far, unless no fleet has held yet."""
        self._simulator, self._progress = simulator, progress

        async def search_all() -> None:
            gpus = [gpu for gpu, fp8 in self.replicas if not fp8]
            await asyncio.gather(*(self._search_both(gpu) for gpu in gpus))
            await asyncio.gather(self._run_slower(), self._search_with_fp8())

        try:
            asyncio.run(search_all())
        except KeyboardInterrupt:
            if not self._found:
                raise
            return self.outcome(interrupted=True)
        return self.outcome()

    def outcome(self, interrupted: bool = False) -> Plan:
        def options(fp8: bool) -> list[Option]:
            return sorted((o for o, on in self._found.values() if on.replica.fp8 == fp8), key=_rank)

        share, ruled_out = self._question.share, sorted(self.ruled_out)
        return Plan(
            options(False),
            options(True),
            ruled_out,
            share,
            SLOWDOWN,
            self._simulations,
            interrupted,
        )

    def _prune(self, replicas: list[Replica]) -> tuple[list[Replica], str]:
        """One GPU's replicas that might hold, the likeliest first, and why if there are none."""
        question = self._question
        idle = {r: self._bounds.idle_share(r.machine, question.targets) for r in replicas}
        able = [
            replace(each, fewest=self._bounds.fewest_replicas(each.machine, each.ranks))
            for each in replicas
            if idle[each] >= question.share
        ]
        if not able:
            best = max(replicas, key=idle.__getitem__)
            return [], (
                f"even on an idle server with every prefix cached, {1 - idle[best]:.1%} of "
                f"requests miss the targets on the best replica, of {best.gpus} GPUs"
            )
        if (fewest := min(each.fewest * each.gpus for each in able)) > question.most_gpus:
            return [], f"the work alone needs {fewest} GPUs, over --max-gpus"
        # Where no rate bounds the fleet, larger replicas come first, as they pool their caches.
        able.sort(key=lambda each: (-idle[each], -each.gpus))
        return sorted(able, key=lambda r: r.fewest * r.gpus if self._bounds.span_s else 0), ""

    async def _search_both(self, gpu: str) -> None:
        """Of two fleets of one size, a policy must not get the credit for the better layout."""
        await asyncio.gather(*(self._search(gpu, policy) for policy in POLICIES))
        found = [(p, on) for (g, p, _), (_, on) in self._found.items() if g == gpu]
        await asyncio.gather(
            *(
                self._judge(policy, replace(other, setting=own.setting))
                for (policy, own), (_, other) in permutations(found, 2)
                if own.gpus == other.gpus and own.replica != other.replica
            )
        )

    async def _search(self, gpu: str, policy: str, fp8: bool = False) -> None:
        question, replicas = self._question, self.replicas[gpu, fp8]
        search = FleetSearch(replicas, question.most_gpus, partial(self._judge, policy))
        await search.run(*first_and_changes(policy, self._problem(replicas[0])))
        if search.best is None and not fp8:
            limit = f"no fleet tried, of up to {question.most_gpus} GPUs, meets the targets"
            self.ruled_out.append(f"{gpu} with {policy}: {limit}")

    async def _search_with_fp8(self) -> None:
        """It changes the output, so it is only asked whether it beats the cheapest fleet."""
        able = [gpu for gpu, fp8 in self.replicas if fp8]
        cheapest = next((o for o in self.outcome().options if o.gpu in able), None)
        if not able:
            return
        gpu, policy = (cheapest.gpu, cheapest.policy) if cheapest else (able[0], POLICIES[0])
        if cheapest:
            rival = self._found[gpu, policy, False][1]
            search = FleetSearch(self.replicas[gpu, True], rival.gpus, partial(self._judge, policy))
            await search.undercut(rival)
        else:
            await self._search(gpu, policy, fp8=True)

    async def _run_slower(self) -> None:
        """Only for the answer, as each such run is a whole one."""
        for best in self.outcome().options[:1]:
            layout = self._found[key := (best.gpu, best.policy, False)][1]
            slower = self._summarise(await self._simulate(layout, best.policy, SLOWDOWN))
            self._found[key] = (
                replace(best, inside_targets_if_slower=slower["inside_targets"]),
                layout,
            )

    async def _judge(self, policy: str, layout: Layout) -> Grade:
        routing = layout.count > 1 and layout.setting.routing
        key = layout.replica, layout.count, routing, self._candidate(layout, policy)
        if key not in self._grades:
            self._grades[key] = await self._grade(layout, policy)
        return self._grades[key]

    async def _grade(self, layout: Layout, policy: str) -> Grade:
        try:
            run = await self._simulate(layout, policy)
        except SettingRefused:
            # Some releases refuse a policy on ranks in lock step, or a tier for some models.
            if layout.replica.ranks == 1 and layout.setting == Setting(layout.setting.routing):
                raise
            return Grade(0.0)
        return Grade(self._mark(layout, policy, run), needless_changes(run, self._bounds))

    def _mark(self, layout: Layout, policy: str, run: Run) -> float:
        """Short of holding, the misses allowed as a share of those made."""
        question, replica = self._question, layout.replica
        if run.gave_up:
            return len(run.results) / len(question.trace.requests)
        summary = self._summarise(run)
        if (inside := summary["inside_targets"] or 0) < question.share:
            return (1 - question.share) / (1 - inside)
        if self._lags(run):
            return 1.0
        key, new = (replica.gpu, policy, replica.fp8), self._option(layout, policy, summary)
        if key not in self._found or _rank(new) < _rank(self._found[key][0]):
            self._found[key] = new, layout
        return HOLDS

    async def _simulate(self, layout: Layout, policy: str, slowdown: float = 1.0) -> Run:
        question = self._question
        job = self._problem(layout.replica).job(
            self._candidate(layout, policy), Conditions(0, slowdown)
        )
        job = replace(job, replicas=layout.count, routing=layout.setting.routing, rough=True)
        if slowdown == 1:
            may_miss = floor(round((1 - question.share) * len(question.trace.requests), 6))
            job = replace(job, give_up=(question.targets, may_miss + 1))
        run = await asyncio.wrap_future(self._simulator.submit(job))
        self._simulations += 1
        self._progress()
        return run

    def _new_problem(self, replica: Replica) -> Problem:
        question = self._question
        return Problem(
            question.trace,
            _with_coarse_blocks(replica.machine, self._bounds.mean_uncached_tokens),
            question.targets,
            "share",
            question.share,
            question.engine_options,
            host_memory_gib=question.host_gib_per_gpu * replica.tensor_parallel,
            ranks=replica.ranks,
            vllm=question.vllm,
        )

    def _candidate(self, layout: Layout, policy: str) -> Candidate:
        """The tier copies what the GPUs hold, so it must be larger."""
        problem, setting = self._problem(layout.replica), layout.setting
        cache_bytes = problem.machine.shape.kv_tokens * problem.machine.kv_bytes_per_token
        if (problem.host_memory_gib or 0) * 2**30 <= cache_bytes:
            setting = replace(setting, host_tier=False)
        return candidate_for(policy, problem, setting)

    def _lags(self, run: Run) -> bool:
        if not (span_s := self._bounds.span_s):
            return False
        started_s = max((r.first_token_s or 0) - (r.alone_s or 0) for r in run.results)
        return started_s > span_s * (1 + _DRAIN_SHARE) + (self._question.targets.ttft_ms or 0) / 1e3

    def _summarise(self, run: Run) -> Summary:
        question = self._question
        return summarise(run.results, "modelled", question.targets, question.short_tokens)

    def _option(self, layout: Layout, policy: str, summary: Summary) -> Option:
        replica, candidate = layout.replica, self._candidate(layout, policy)
        price = self._question.prices.get(replica.gpu)
        return Option(
            gpu=replica.gpu,
            policy=policy,
            gpus=layout.gpus,
            tensor_parallel_size=replica.tensor_parallel,
            data_parallel_size=replica.ranks,
            replicas=layout.count,
            routing=layout.setting.routing if layout.count > 1 else None,
            max_model_len=replica.machine.shape.max_model_len,
            knobs=candidate.knobs,
            vllm_flags=candidate.flags,
            cost_per_hour=price and price * layout.gpus,
            summary=summary,
        )


def _rank(option: Option) -> tuple[float, float, str]:
    """The cheapest, and then the surest. Stock is simpler, so it wins where it is as good."""
    inside = (option.summary["inside_targets"] or 0) * (1 if option.policy == "stock" else AS_GOOD)
    return option.cost_per_hour or option.gpus, -inside, option.gpu


def _with_coarse_blocks(machine: Machine, uncached_tokens: float) -> Machine:
    """Blocks that are small beside what a prompt adds barely change a result, and run faster."""
    shape = machine.shape
    size = shape.block_size
    while (
        2 * size <= uncached_tokens / _BLOCKS_PER_PROMPT and not shape.hybrid and not shape.window
    ):
        size *= 2
    tokens = shape.kv_tokens + -shape.kv_tokens % size  # The longest request must still fit.
    return replace(machine, shape=replace(shape, block_size=size, kv_tokens=tokens))
