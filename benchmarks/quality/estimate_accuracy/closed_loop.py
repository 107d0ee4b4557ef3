"""A run's mean TTFT and TPOT: by a formula that is cheap enough to fit through, or simulated."""

from dataclasses import replace
from math import ceil
from random import Random
from statistics import fmean

from benchmarks.quality.estimate_accuracy.runs import (
    BUDGET,
    REQUESTS_PER_CLIENT,
    SHORTEST,
    MeasuredRun,
)
from patcher.lab.sim.cost import CostModel, Machine
from patcher.lab.sim.job import Job
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Request, Trace
from patcher.lab.workload.prefix_tree import PrefixTree

_FIRST = 1 / REQUESTS_PER_CLIENT  # The share of requests that arrive in the opening burst.
_STEPS_AHEAD = 1.5  # A request arrives halfway through a step, and the next is already planned.


def by_formula(run: MeasuredRun, cost: CostModel) -> tuple[float, float]:
    scale = (1 + SHORTEST) / 2
    prompt, output = run.prompt_tokens * scale, run.output_tokens * scale
    context = prompt + output / 2
    running = max(1, min(run.clients, run.shape.kv_tokens / context))
    attention_s = cost.per_attention_pair_ns * prompt**2 / 2e9

    def step_s(decodes: float, prompts: float) -> float:
        reads_s = decodes * cost.per_cached_token_ns * context / 1e9
        layers_s = cost.layers_seconds(decodes + prompts * prompt, decodes)
        return layers_s + reads_s + prompts * attention_s

    # While a request decodes, every other client sends one prompt; in the last round, half do.
    prompts, chunks = (running - 1) * (1 - _FIRST / 2), ceil(prompt / (BUDGET - running))
    mixed_steps = min(output, prompts * chunks)
    decode_s = step_s(running, 0)
    mixed_s = step_s(running, prompts / mixed_steps if prompts else 0)
    tpot = decode_s + (mixed_s - decode_s) * mixed_steps / output

    mixed_share = mixed_s * mixed_steps / output / tpot
    ahead_s = _STEPS_AHEAD * (decode_s + mixed_share * (mixed_s - decode_s))
    later_s = ahead_s + chunks * step_s(running, 1 / chunks)
    per_step = BUDGET / prompt
    first_s = min(run.clients, (run.clients + per_step) / 2) / per_step * step_s(0, per_step)
    # By Little's law, the clients that the KV cache has no room for wait their turn.
    no_room_s = (run.clients / running - 1) * output * tpot * (1 - _FIRST / 2)
    engine_s = _FIRST * first_s + (1 - _FIRST) * later_s + no_room_s
    return cost.request_latency_ms / 1e3 + engine_s, tpot


def by_simulator(run: MeasuredRun, cost: CostModel, simulator: Simulator) -> tuple[float, float]:
    random, prefixes = Random(0), PrefixTree()
    requests = []
    for number in range(run.clients * REQUESTS_PER_CLIENT):
        prompt, output = (
            random.randint(round(SHORTEST * nominal), nominal)
            for nominal in (run.prompt_tokens, run.output_tokens)
        )
        requests.append(Request(str(number), 0, prompt, output, 0, 0))
    trace = Trace(run.title, "closed loop", requests, prefixes, concurrency=run.clients)
    shape = replace(run.shape, max_model_len=run.prompt_tokens + run.output_tokens)
    [done] = simulator.run_all([Job(trace, Machine(run.title, cost, shape, BUDGET, 1024))])
    ttft_ms = fmean(result.ttft_ms or 0 for result in done.results)
    return ttft_ms / 1e3, fmean(result.tpot_ms or 0 for result in done.results) / 1e3
