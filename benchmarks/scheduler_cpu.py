"""CPU per step under each policy, as a ratio to the unpatched scheduler in the same run."""

import gc
import sys
import time
from typing import Any

from patcher.engine.activate import activate
from patcher.engine.trees import patched_tree
from patcher.engine.wheels import stock_tree
from patcher.report.text import format_table
from patcher.sim.hashes import block_hasher
from patcher.workload import Request
from patcher.workload.prefix_tree import ROOT, PrefixTree

WARM_UP_STEPS, ROUNDS, STEPS_PER_ROUND = 150, 80, 20
OUTPUT_TOKENS = 40
# Prompt length, and the prefix that all share. With equal prompts, a policy and stock admit
# as many in a step, so the difference is the policy's own cost.
QUEUES: dict[str, tuple[int, int]] = {
    "all long": (6000, 0),
    "all long, shared prefix": (8000, 2000),
    "all short": (400, 0),
}


class Load:
    """A scheduler whose queue is kept at one length."""

    def __init__(self, queue: str, waiting: int, **arguments: Any) -> None:
        from tests.policy.on_vllm.harness import DENSE, Server

        shape = type(DENSE)(kv_tokens=1_000_000)
        self.server = Server(shape, seqs=256, **{"async_scheduling": True} | arguments)
        self.length, shared_tokens = QUEUES[queue]
        self.prefixes = PrefixTree()
        self.shared = self.prefixes.extend(ROOT, shared_tokens)
        self.waiting = waiting
        self.run(WARM_UP_STEPS)

    def run(self, steps: int) -> tuple[float, float, float]:
        """Seconds in schedule(), seconds with update_from_output() too, and tokens, per step."""
        server, scheduler = self.server, self.server.scheduler
        spent = {"schedule": 0.0, "update_from_output": 0.0}

        def timed(name: str) -> Any:
            def call(*arguments: Any) -> Any:
                start = time.thread_time()
                result = getattr(type(scheduler), name)(scheduler, *arguments)
                spent[name] += time.thread_time() - start
                return result

            return call

        for name in spent:
            setattr(scheduler, name, timed(name))
        tokens = 0
        for _ in range(steps):
            while scheduler.get_request_counts()[1] < self.waiting:
                number = len(server.requests)
                length = self.length
                # Real hashing would take minutes to fill the queue, and is not what is timed.
                node = self.prefixes.extend(self.shared, length)
                request = Request(str(number), 0.0, length, OUTPUT_TOKENS, 0, node)
                hasher = block_hasher(self.prefixes, request, number, 16)
                server.submit(request.id, length, OUTPUT_TOKENS, block_hasher=hasher)
            tokens += sum(server.step().values())
        return spent["schedule"] / steps, sum(spent.values()) / steps, tokens / steps


def compare(version: str, queue: str, waiting: int, knobs: dict[str, Any]) -> list[str]:
    from tests.policy.on_vllm.stock import stock_arguments

    patched = Load(queue, waiting, **knobs)
    # Stock gets the same budget or, where a time target cuts steps short, their mean size.
    budget = round(patched.run(100)[2]) if "target_itl_ms" in knobs else patched.server.budget
    stock = Load(queue, waiting, budget=budget, **stock_arguments(version, True))
    rounds = [(patched.run(STEPS_PER_ROUND), stock.run(STEPS_PER_ROUND)) for _ in range(ROUNDS)]
    ours, theirs = ([sum(r[side][i] for r in rounds) / ROUNDS for i in range(3)] for side in (0, 1))
    del patched, stock
    gc.collect()
    micros = [f"{side[0] * 1e6:.0f}" for side in (theirs, ours)]
    return [*micros, *(f"{mine / other:.2f}" for mine, other in zip(ours, theirs, strict=True))]


def main(version: str) -> None:
    activate(patched_tree(stock_tree(version)))
    from tests.policy.on_vllm.harness import adaptive, slots

    gc.disable()
    policies = {"slots P=2 L=2": slots(2), "slots P=4 L=1": slots(4, 1, 4096)}
    policies["adaptive"] = adaptive() | {"budget": 16384}
    rows = [
        [name, queue, f"{waiting:,}", *compare(version, queue, waiting, knobs)]
        for name, knobs in policies.items()
        for queue in QUEUES
        for waiting in (100, 5000)
    ]
    header = ["Policy", "Queue", "Waiting", "Stock, us", "Policy, us"]
    header += ["Ratio", "With the update", "Ratio of tokens"]
    print(f"vLLM {version}, CPU per schedule() call", format_table(header, rows, left=2), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "0.35.0")
