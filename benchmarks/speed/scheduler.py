"""CPU per step under each policy, as a ratio to the unpatched scheduler in the same run."""

import argparse
import gc
import time
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.quality.policies.settings import policy
from benchmarks.stock import stock_arguments
from patcher.lab.engine.activate import activate
from patcher.lab.engine.shape import ModelShape
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.report.text import format_table
from patcher.lab.sim.clock import Clock
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.hashes import block_hasher
from patcher.lab.workload import Request
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree

WARM_UP_STEPS, ROUNDS, STEPS_PER_ROUND = 150, 80, 20
BURST_STEPS, BURST_REPEATS = 200, 3
OUTPUT_TOKENS, TOKENS_PER_TURN = 40, 1000
MANY_TENANTS = 10_000
BUDGET = "max_num_batched_tokens"


class Queue(NamedTuple):
    length: int
    shared: int = 0  # The prefix that all prompts have.
    tenants: int = 1
    turns: int = 1  # A request that ends comes back, longer, until it has had so many.
    output: int = OUTPUT_TOKENS
    spread: bool = False  # Whether answers differ in length, so that they do not end together.
    asked: Mapping[str, object] = {}


# With equal prompts, a policy and stock admit as many in a step, so the difference is the
# policy's own cost. With sessions, a policy's tokens go to more requests, which vLLM pays for.
QUEUES = {
    "all long": Queue(6000),
    "all long, shared prefix": Queue(8000, 2000),
    "all short": Queue(400),
    "sessions": Queue(6000, 2000, turns=5),
}
BURSTS = {
    "20,000 at once": (Queue(500), 20_000),
    "5,000 on a cold prefix": (Queue(4200, 4000), 5000),
}
POLICIES = {
    "slots P=2 L=2": "trace-round1",
    "slots P=4 L=1": "mixed",
    "adaptive": "adaptive",
    "agents": "agents",
}


class Timing(NamedTuple):
    schedule_s: float
    whole_s: float  # With the adding of requests and `update_from_output`.
    tokens: float
    requests: float


class Stopwatch:
    """Adds up the CPU seconds in each of a scheduler's entry points."""

    def __init__(self, scheduler: Any) -> None:
        self.spent = dict.fromkeys(("schedule", "update_from_output", "add_request"), 0.0)
        for name in self.spent:
            self._time(scheduler, name)

    def _time(self, scheduler: Any, name: str) -> None:
        method = getattr(scheduler, name)

        def timed(*arguments: Any) -> Any:
            start = time.thread_time()
            result = method(*arguments)
            self.spent[name] += time.thread_time() - start
            return result

        setattr(scheduler, name, timed)


class Load:
    """A scheduler, and the requests to fill its queue with."""

    def __init__(self, queue: Queue, arguments: dict[str, Any]) -> None:
        from patcher.lab.engine.core import Engine, build_config

        shape = ModelShape(kv_tokens=1_000_000)
        usual: dict[str, Any] = {"async_scheduling": True, BUDGET: REFERENCE.default_budget}
        self.engine = Engine(shape, build_config(shape, **usual | arguments))
        self.clock = Clock(REFERENCE.cost)
        self.clock.attach(self.engine.scheduler)
        self._queue, self._prefixes = queue, PrefixTree()
        self._shared = self._prefixes.extend(ROOT, queue.shared)
        self._sent: list[Request] = []
        self._spent = Stopwatch(self.engine.scheduler).spent

    def step(self, waiting: int) -> Timing:
        """Fills the queue to `waiting`, and runs one step."""
        engine, queue, spent = self.engine, self._queue, self._spent
        spent.update(dict.fromkeys(spent, 0.0))
        for _ in range(waiting - engine.scheduler.get_request_counts()[1]):
            self._send(self._shared, queue.length)
        batch = engine.schedule()
        self.clock.launch([batch])
        if len(engine.in_flight) >= engine.max_in_flight:
            self.clock.collect()
            for output in engine.finish_oldest():
                last = self._sent[int(output.request_id)]
                length = last.prompt_tokens + TOKENS_PER_TURN
                if output.finished and length < queue.length + queue.turns * TOKENS_PER_TURN:
                    self._send(last.prefix_node, length)
        return Timing(spent["schedule"], sum(spent.values()), batch.total, len(batch.tokens))

    def run(self, steps: int, waiting: int) -> list[Timing]:
        return [self.step(waiting) for _ in range(steps)]

    def _send(self, parent: int, length: int) -> None:
        number, node = len(self._sent), self._prefixes.extend(parent, length)
        queue = self._queue
        output = queue.output + queue.spread * (number % queue.output - queue.output // 2)
        request = Request(str(number), 0.0, length, output, 0, node)
        self._sent.append(request)
        # Real hashing would take minutes to fill the queue, and is not what is timed.
        hasher = block_hasher(self._prefixes, request, number, ModelShape.block_size)
        asked = {"tenant": str(number % queue.tenants), **queue.asked}
        self.engine.add(request.id, [0] * length, output, block_hasher=hasher, extra_args=asked)


def _mean(timings: Iterable[Timing]) -> Timing:
    return Timing(*map(fmean, zip(*timings, strict=True)))


def _is_adaptive(knobs: dict[str, Any]) -> bool:
    return knobs.get("prefill_policy") == "adaptive"


def _stock(version: str, budget: int) -> dict[str, Any]:
    return {BUDGET: budget, "max_num_seqs": 256} | stock_arguments(version, True)


def steady(version: str, queue: Queue, waiting: int, knobs: dict[str, Any]) -> list[str]:
    gc.collect()
    patched = Load(queue, knobs)
    patched.run(WARM_UP_STEPS, waiting)
    stock = Load(queue, _stock(version, knobs.get(BUDGET, REFERENCE.default_budget)))

    def take_turns(steps: int) -> tuple[Timing, Timing]:
        mine = _mean(patched.run(steps, waiting))
        if _is_adaptive(knobs):  # stock's budget follows the steps that the policy chooses
            stock.engine.scheduler.max_num_scheduled_tokens = round(mine.tokens)
        return mine, _mean(stock.run(steps, waiting))

    take_turns(WARM_UP_STEPS)
    rounds = [take_turns(STEPS_PER_ROUND) for _ in range(ROUNDS)]
    ours, theirs = map(_mean, zip(*rounds, strict=True))
    micros = [f"{side.schedule_s * 1e6:.0f}" for side in (theirs, ours)]
    ratios = (f"{mine / other:.2f}" for mine, other in zip(ours, theirs, strict=True))
    return [f"{ours.tokens:.0f}", *micros, *ratios]


def longest_call_s(queue: Queue, waiting: int, arguments: dict[str, Any]) -> float:
    """The least of a few runs, since one interruption would set the longest call."""

    def once() -> float:
        gc.collect()
        load = Load(queue, arguments)
        return max(step.schedule_s for step in (load.step(waiting), *load.run(BURST_STEPS, 0)))

    return min(once() for _ in range(BURST_REPEATS))


def steady_table(version: str, policies: dict[str, dict[str, Any]]) -> str:
    rows = [
        [name, kind, f"{waiting:,}", *steady(version, queue, waiting, knobs)]
        for name, knobs in policies.items()
        for kind, queue in QUEUES.items()
        for waiting in (100, 5000)
        if queue.turns == 1 or _is_adaptive(knobs)
    ]
    header = ["Policy", "Queue", "Waiting", "Tokens a step", "Stock, us", "Policy, us"]
    header += ["Ratio", "With adds and updates", "Ratio of tokens", "Of requests"]
    return format_table(header, rows, left=2)


def burst_table(version: str, policies: dict[str, dict[str, Any]]) -> str:
    rows = []
    for kind, burst in BURSTS.items():
        stock_s = longest_call_s(*burst, _stock(version, REFERENCE.default_budget))
        for name, knobs in policies.items():
            ours_s = longest_call_s(*burst, knobs)
            figures = (stock_s * 1e3, ours_s * 1e3, ours_s / stock_s)
            rows.append([name, kind, *(f"{figure:.2f}" for figure in figures)])
    header = ["Policy", "Queue", "Stock's longest, ms", "Policy's longest, ms", "Ratio"]
    return format_table(header, rows, left=2)


def tenants_table(version: str, policies: dict[str, dict[str, Any]]) -> str:
    """As many wait as there are tenants."""
    knobs, rows = dict(policy("adaptive", tenant_header="x-tenant").arguments), []
    for length in (400, 2000):
        loads = [Load(Queue(length, tenants=count), knobs) for count in (1, MANY_TENANTS)]
        for load in loads:
            load.run(WARM_UP_STEPS, MANY_TENANTS)
        rounds = [
            [_mean(load.run(STEPS_PER_ROUND, MANY_TENANTS)) for load in loads]
            for _ in range(ROUNDS // 4)
        ]
        one, many = map(_mean, zip(*rounds, strict=True))
        rows.append([str(length), *(f"{a / b:.2f}" for a, b in zip(many, one, strict=True))])
    header = ["Prompt", f"{MANY_TENANTS:,} tenants over one", "With adds and updates"]
    return format_table([*header, "Ratio of tokens", "Of requests"], rows)


def main() -> None:
    tables = {"steady": steady_table, "burst": burst_table, "tenants": tenants_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", default="0.35.0")
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    parser.add_argument(
        "--profiles", nargs="+", choices=POLICIES.values(), default=list(POLICIES.values())
    )
    args = parser.parse_args()
    policies = {
        name: dict(policy(profile).arguments)
        for name, profile in POLICIES.items()
        if profile in args.profiles
    }
    activate(patched_tree(stock_tree(args.version)))
    gc.disable()
    print(f"vLLM {args.version}, CPU per schedule() call")
    for name in args.only:
        print("", tables[name](args.version, policies), sep="\n", flush=True)


if __name__ == "__main__":
    main()
