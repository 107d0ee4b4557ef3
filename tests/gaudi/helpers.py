from itertools import product

from hypothesis import settings
from hypothesis import strategies as st

from patcher.serve.gaudi.shapes import Limits

EXAMPLE = ("--seq-min=512", "--seq-max=1536", "--seq-step=128", "--batch-sizes=1,8,128")
SERVER = Limits(model_length=16384, sequences=128, budget=8192, kv_tokens=420_000)
seeded = settings(derandomize=True, deadline=None, max_examples=60)
any_limits = st.builds(
    Limits,
    model_length=st.integers(2, 40_000),
    sequences=st.integers(1, 300),
    budget=st.integers(2, 10_000),
    block_size=st.sampled_from([64, 128, 256]),
    kv_tokens=st.none() | st.integers(40_000, 500_000),
)


def read_file(lines):
    """The prompt buckets as (batch size, query, blocks), and the decode ones without a query."""
    buckets = []
    for line in lines:
        if not line.startswith("#"):
            items = eval(line, {"__builtins__": {"range": range}})
            buckets += product(*([item] if isinstance(item, int) else item for item in items))
    prompts = [bucket for bucket in buckets if bucket[1] != 1]
    return prompts, [(size, blocks) for size, query, blocks in buckets if query == 1]
