"""EAGLE reads past a chunk's end, and gives up the last block of a cache hit."""

from tests.policy.on_vllm.harness import Server, eagle, slots


def test_prompts_share_a_step(mode):
    server = Server(**slots(2), **eagle(), **mode)
    for name in "ab":
        server.submit(name, 9000)
    assert server.step() == {"a": 2048, "b": 2048}
    server.run(limit=20)
    assert server.finished == ["a", "b"]


def test_a_shared_prefix_is_computed_once(mode, policy):
    server = Server(**policy, **eagle(), **mode)
    for name in "abc":
        server.submit(name, 8000, prefix=[1] * 6400)
    computed = sum(sum(step.values()) for step in server.run(limit=200))
    assert 8000 + 2 * 1600 <= computed <= 8000 + 2 * (1600 + server.shape.block_size)
