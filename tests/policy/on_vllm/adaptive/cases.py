"""Set-ups on which a policy once did far worse than stock. Each gives stock's job and ours."""

import random
from dataclasses import replace

from benchmarks.quality.regret.bound import STOCK_BUDGET, Pair, beside_stock
from benchmarks.quality.regret.draws import UNEVEN
from patcher.lab.sim.cost import SMOOTH
from patcher.lab.sim.effects import Effects
from patcher.lab.workload import Request, Trace, load_trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree

CHAT = ((200, 1500), (100, 300))  # Tokens in and out.


class Traffic:
    def __init__(self, seed=0):
        self._tree, self._rng, self._requests = PrefixTree(), random.Random(seed), []

    def add(self, name, at_s, prompt, output, continues=None, **fields):
        """A length is a number, or a range to draw it from."""
        prompt, output = (
            self._rng.randint(*length) if isinstance(length, tuple) else length
            for length in (prompt, output)
        )
        node = self._tree.extend(continues.prefix_node if continues else ROOT, prompt)
        self._requests.append(Request(name, at_s, prompt, output, 0, node, **fields))
        return self._requests[-1]

    def document(self, length):
        """A prefix for requests to continue, which is never sent by itself."""
        length = self._rng.randint(*length) if isinstance(length, tuple) else length
        return Request("", 0, length, 0, 0, self._tree.extend(ROOT, length))

    def chat(self, rate, start_s, end_s, prompt, output):
        while start_s < end_s:
            self.add(f"chat {len(self._requests)}", start_s, prompt, output)
            start_s += self._rng.expovariate(rate)

    def trace(self, concurrency=None):
        requests = sorted(self._requests, key=lambda request: request.arrival_s)
        return Trace("case", "built-in", requests, self._tree, concurrency=concurrency)


def machine(effects=None, shape=None, **cost):
    """The reference machine with no launch time, and with these changes."""
    shape = replace(SMOOTH.shape, **shape or {})
    shape = replace(shape, max_model_len=min(shape.max_model_len, shape.kv_tokens))
    return replace(
        SMOOTH, cost=replace(SMOOTH.cost, **cost), shape=shape, effects=effects or Effects()
    )


def floor(requests=100):
    trace = load_trace("mixed").select(0, requests).scale_time(3 / 2.5)
    return beside_stock(trace, machine(Effects(prefill_floor_ms=55)))


def mixed_step(seconds=20):
    traffic = Traffic()
    traffic.add("decode", 0, 80_000, 100 * seconds)
    traffic.chat(3, 6, 6 + seconds, (1000, 2000), (50, 150))
    return beside_stock(traffic.trace(), machine(mixed_step_per_context_token_ns=700))


def large_model(seed, seconds=40):
    """Whether the policy starves prompts here has depended on how the first few arrive."""
    traffic = Traffic(seed)
    traffic.chat(1, 0, seconds, 6000, 100)
    return beside_stock(traffic.trace(), machine(weight_read_ms=52, per_token_us=60))


def tight_cache(seconds=30):
    traffic = Traffic()
    traffic.chat(6, 0, seconds, (1000, 2000), (200, 400))
    traffic.add("long", 4, 48_000, 10)
    return beside_stock(traffic.trace(), machine(shape={"kv_tokens": 56_000}))


def full_seats(clients=38, sequences=32, requests=500):
    traffic = Traffic()
    for number in range(requests):
        if number == 2 * clients:
            traffic.add("long", 0, 16_000, 10)
        traffic.add(f"chat {number}", 0, (500, 1500), (40, 120))
    return beside_stock(traffic.trace(clients), SMOOTH, max_num_seqs=sequences)


def hybrid_turns(profile="adaptive", **arguments):
    """Two conversations open, and then take six turns between them."""
    traffic, turns = Traffic(), []
    traffic.add("decode", 0, 100, 800)
    for number in range(8):
        turns.append(
            traffic.add(
                f"{'opening' if number < 2 else 'turn'} {number}",
                0.1,
                60_000 + 600 * (number // 2),
                10,
                continues=turns[-2] if number >= 2 else None,
                session="both",
                after=tuple(turn.id for turn in turns[-1:]),
            )
        )
    shape = {"hybrid": True, "block_size": 2176, "kv_tokens": 160_000}
    stock, ours = beside_stock(
        traffic.trace(), machine(shape=shape, per_token_us=100), profile, **arguments
    )
    # At a smaller budget stock misses the cache too, and so would set no standard.
    budget = {"max_num_batched_tokens": STOCK_BUDGET}
    return Pair(replace(stock, arguments=stock.arguments | budget), ours)


def barely_fits(profile="adaptive", prefix_cache=True):
    traffic = Traffic()
    for number in range(32):
        traffic.add(f"decode {number}", 0, 500, 700)
    traffic.add("long", 1, 78_000, 10)
    small = machine(shape={"kv_tokens": 100_000})
    return beside_stock(traffic.trace(), small, profile, enable_prefix_caching=prefix_cache)


def blocked_head():
    traffic = Traffic()
    traffic.add("decode", 0, 60_000, 3000)
    traffic.add("head", 4, 60_000, 10)
    for number in range(50):
        traffic.add(f"small {number}", 4.5 + number / 2, 4000, 20)
    return beside_stock(traffic.trace(), machine(shape={"kv_tokens": 100_000}))


def nobody_decoding():
    """A few seconds of chat first let the policy time some steps."""
    traffic = Traffic()
    traffic.chat(3, 0, 4, (1000, 4000), 50)
    opening = traffic.add("opening", 4, 8000, 20)
    traffic.add("long", 10, 120_000, 10)
    traffic.add("turn", 16, 8200, 10, continues=opening)
    return beside_stock(traffic.trace(), SMOOTH)


def lock_step(ranks=8, seconds=8):
    traffic = Traffic()
    traffic.chat(1.5 * ranks, 0, seconds, (1000, 16_000), (50, 150))
    return Pair(
        *(replace(job, lock_step_ranks=ranks) for job in beside_stock(traffic.trace(), SMOOTH))
    )


def late_output(launch_ms, requests=100):
    slow = machine(Effects(blocking_over_tokens=512, blocking_ms=launch_ms))
    return beside_stock(load_trace("mixed").select(0, requests), slow, async_scheduling=True)


def _reported(traffic, target_ms, shape=None, budget=STOCK_BUDGET, **arguments):
    return beside_stock(
        traffic.trace(),
        machine(shape={"block_size": 128, **(shape or {})}),
        target_itl_ms=target_ms,
        max_num_batched_tokens=budget,
        async_scheduling=True,
        **arguments,
    )


def another_adapter(target_ms, seconds=12):
    """One adapter fits. "decode", "prompt" and "chat" are each to get one of their own."""
    traffic = Traffic()
    traffic.add("decode", 0, 500, 400)
    traffic.add("prompt", 2.2, 6000, 10)
    traffic.chat(5, 2.3, 2.3 + seconds, *CHAT)
    return _reported(traffic, target_ms, enable_lora=True, max_loras=1)


def scoring_beside_chat(target_ms, shared=6000, prompts=40, seconds=10):
    """The "scored" prompts are to ask for `prompt_logprobs`, so they never read the cache."""
    traffic = Traffic()
    traffic.chat(3, 0, seconds, *CHAT)
    document = traffic.document(shared)
    for number in range(prompts):
        traffic.add(f"scored {number}", 3, (6030, 6200), 1, continues=document)
    return _reported(traffic, target_ms)


def sorted_batch(target_ms, documents=100):
    traffic = Traffic()
    for number in range(documents):
        document = traffic.document((4000, 4400))
        lengths = (document.prompt_tokens + 30, document.prompt_tokens + 600)
        for question in range(8):
            traffic.add(f"question {number}.{question}", 0, lengths, 30, continues=document)
    return _reported(traffic, target_ms, {"kv_tokens": 130_000, "max_model_len": 8192})


def sliding_windows(target_ms, budget=STOCK_BUDGET, seconds=12):
    traffic = Traffic()
    traffic.chat(5, 0, seconds, (500, 2000), (300, 700))
    for at_s in range(4, seconds, 8):
        traffic.add(f"document {at_s}", at_s, 30_000, 10)
    shape = {"window": 1024, "window_groups": 5, "kv_tokens": 200_000, "max_model_len": 32_768}
    return _reported(traffic, target_ms, shape, budget)


def loose_target(target_ms, prompts=50):
    traffic = Traffic()
    for number in range(prompts):
        traffic.add(f"short {number}", number / 4, 200, 100)
    traffic.add("patient", 5.1, 100_000, 10, target_ttft_ms=3_600_000)
    return _reported(traffic, target_ms)


def steep_jump(target_ms, seconds=0):
    """Four GB200s in vllm 56975. With no seconds of traffic, one decode and one prompt."""
    traffic = Traffic()
    if seconds:
        traffic.chat(5, 0, seconds, *CHAT)
        for at_s in range(2, 2 * seconds, 5):
            traffic.add(f"long {at_s}", at_s / 2, (16_000, 60_000), 10)
    else:
        traffic.add("decode", 0, 100, 600)
        traffic.add("long", 1, 40_000, 10)
    costs = {"step_overhead_ms": 12, "weight_read_ms": 0, "per_token_us": 19.6, "launch_ms": 177}
    attention = {"per_attention_pair_ns": 0, "per_cached_token_ns": 0}
    steep = machine(Effects(per_chunk_ms=12), {"block_size": 128}, **costs, **attention)
    arguments = {"max_num_batched_tokens": 16_384, "async_scheduling": False}
    return beside_stock(traffic.trace(), steep, target_itl_ms=target_ms, **arguments)


def decodes_above_the_target(seed, seconds=60):
    traffic = Traffic(seed)
    traffic.chat(1.2, 0, seconds, (7000, 8000), (50, 250))
    large = machine(UNEVEN, {"block_size": 128}, weight_read_ms=53, per_token_us=62, launch_ms=30)
    stock, ours = beside_stock(traffic.trace(), large, target_itl_ms=50, async_scheduling=True)
    return Pair(stock, replace(ours, arguments=ours.arguments | {"max_num_batched_tokens": 16_384}))
