import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from patcher.lab.workload import Request, Trace, load_trace
from patcher.lab.workload.prefix_index import PrefixIndex
from patcher.lab.workload.reuse import find_reuse
from tests.workload.samples import AZURE_HEADER, load, prompts_of, shared_lengths

UNITS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12)


@settings(deadline=None)
@given(st.lists(UNITS, min_size=2, max_size=10), st.sampled_from([1, 16]))
def test_prompts_and_reuse_match_a_brute_force_comparison(originals, block):
    index = PrefixIndex(2)
    nodes = [index.add(b"".join(unit.to_bytes(2) for unit in units)) for units in originals]
    tree, renumbered = index.to_tree(lambda units: units * block)
    requests = [
        Request(str(i), 0, len(units) * block, 1, 0, renumbered[node])
        for i, (units, node) in enumerate(zip(originals, nodes, strict=True))
    ]
    trace = Trace("t", "t", requests, tree, block)
    prompts = prompts_of(trace, range(7, 10))
    assert [len(prompt) for prompt in prompts] == [r.prompt_tokens for r in requests]
    assert shared_lengths(prompts) == [n * block for n in shared_lengths(originals)]
    assert list(find_reuse(trace).reusable_tokens) == [
        max((shared_lengths([prompt, earlier])[0] for earlier in prompts[:i]), default=0)
        for i, prompt in enumerate(prompts)
    ]


def test_more_prompts_than_ids_still_differ_at_once(tmp_path):
    prompts = prompts_of(load(tmp_path, AZURE_HEADER + "0,50,1\n" * 100), range(20, 30))
    assert len({tuple(prompt[:2]) for prompt in prompts}) == 100
    assert {token for prompt in prompts for token in prompt} == set(range(20, 30))


def test_a_very_long_prompt(tmp_path):
    assert len(prompts_of(load(tmp_path, AZURE_HEADER + "0,300000,1\n"))[0]) == 300_000


def test_prompts_depend_on_the_seed_alone():
    trace = load_trace("trace-round1").select(limit=2)
    assert prompts_of(pickle.loads(pickle.dumps(trace))) == prompts_of(trace)
    assert prompts_of(trace, seed=1)[0][:16] != prompts_of(trace)[0][:16]
    assert shared_lengths(prompts_of(trace, seed=1)) == [6500]
