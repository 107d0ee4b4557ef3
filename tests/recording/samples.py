"""Recordings of made-up traffic, through the recorder's own writer."""

import logging
import random
from bisect import bisect_left

from patcher.policy.recorder.layout import FORMAT, KIND, named_blocks
from patcher.policy.recorder.writer import Writer

HEADER = {
    "kind": KIND,
    "format": FORMAT,
    "engine": "e0",
    "rank": 0,
    "vllm_version": "0.35.0",
    "model": "a model",
    "max_model_len": 131_072,
    "kv_tokens": 420_000,
    "kv_bytes_per_token": 131_072,
    "block_size": 16,
    "hash_block_size": 16,
    "hybrid": False,
    "async_scheduling": True,
    "scheduling_policy": "fcfs",
    "stock_defaults": [8192, 256],
    "unmodelled": [],
    "knobs": {"max_num_batched_tokens": 8192, "max_num_seqs": 256},
}


def writer(folder, **header):
    return Writer(folder, HEADER | header, b"secret", logging.getLogger("recorder"))


def row(arrival_s, prompt=10, ttft_s=0.0, tpot_s=0.0, output=2, **fields):
    return {
        "arrival": round(arrival_s * 1e6),
        "queued": 0,
        "scheduled": 0,
        "first_token": round(ttft_s * 1e6),
        "finished": round((ttft_s + tpot_s * (output - 1)) * 1e6),
        "outcome": "stopped",
        "prompt_tokens": prompt,
        "output_tokens": output,
        "cached_tokens": 0,
        "blocks": 0,
        "prefix_ids": [],
    } | fields


def write(folder, records, **header):
    each = writer(folder, **header)
    for record in records:
        each.put(record.copy())
    each.flush()
    return folder


def rows_of(trace, cache_hits):
    """Each request ends at once. The cache holds every earlier prompt, or nothing."""
    tree, computed = trace.prefixes, {}
    for request in trace.requests:
        path = tree.path(request.prefix_node)
        ends = [tree.end[node] for node in path]
        blocks = request.prompt_tokens // 16
        hit = max((computed.get(node, 0) for node in path), default=0) // 16 * cache_hits
        computed.update(zip(path, ends, strict=True))
        ids = [
            f"{path[bisect_left(ends, 16 * n)]} {n}".encode() for n in named_blocks(blocks, hit, 16)
        ]
        fields = {"cached_tokens": 16 * hit, "blocks": blocks, "prefix_ids": ids}
        yield row(request.arrival_s, request.prompt_tokens, output=request.output_tokens, **fields)


def step_runs(cost, longest=30_000, launch_s=0.0, runs=12):
    """Made-up steps. A prefill's launch keeps the step before it from being collected."""
    rng = random.Random(1)
    for _ in range(runs):
        steps = []
        for number in range(32):
            decodes = [rng.randint(100, longest // 4) for _ in range(rng.randint(1, 12))]
            new = min(int(2 ** rng.uniform(4, 13)), longest)
            is_prefill = 0 < number < 31 and rng.random() < 0.4
            chunks = [(new, rng.randint(0, longest - new))] * is_prefill
            shape = [(1, old) for old in decodes] + chunks
            seconds = cost.step_seconds(*zip(*shape, strict=True))
            if chunks:
                late = min(launch_s, seconds)
                steps[-1][0] += round(late * 1e6)
                seconds -= late
            steps.append([round(seconds * 1e6), len(decodes), sum(decodes), max(decodes), chunks])
        yield {"steps": steps}
