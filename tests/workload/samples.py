"""Small trace files, and ways to compare what is read from them."""

import json
from itertools import combinations
from pathlib import Path

import pytest

from patcher.lab.workload import PromptBuilder, load_trace

AZURE_HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


def public_data(name):
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data file ../shared/data/{name} is absent")
    return str(path)


def load(folder, content, **options):
    path = folder / "trace"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_trace(str(path), **options)


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def mooncake(timestamp, length, ids, output=10):
    return {
        "timestamp": timestamp,
        "input_length": length,
        "output_length": output,
        "hash_ids": ids,
    }


def chat(*contents, **fields):
    roles = ["user", "assistant"]
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"model": "m", "messages": messages, "max_tokens": 20, **fields}


def logged(timestamp_ms, body, request_id=None):
    return {"request_id": request_id, "timestamp_ms": timestamp_ms, "body": body}


def shape(trace):
    return [(r.arrival_s, r.prompt_tokens, r.output_tokens) for r in trace.requests]


def shared_lengths(prompts):
    """The common prefix of each pair: (0, 1), (0, 2), ... (1, 2), ..."""
    return [
        next((i for i in range(min(len(a), len(b))) if a[i] != b[i]), min(len(a), len(b)))
        for a, b in combinations(prompts, 2)
    ]


def prompts_of(trace, token_range=range(100, 5000), seed=0):
    builder = PromptBuilder(trace, token_range, seed)
    return [builder.token_ids(request) for request in trace.requests]
