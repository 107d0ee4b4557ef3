"""Under VLLM_BATCH_INVARIANT, some hybrid models take chunks only in multiples of 64 tokens."""

from dataclasses import replace
from functools import partial

import pytest
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from tests.policy.on_vllm.harness import HYBRID, Server, adaptive, slots

LENGTHS = (9000, 6401, 4097, 12_000, 65, 7000, 5000, 8193, 3000, 10_000)


def played(monkeypatch, alignment, **arguments):
    with monkeypatch.context() as model:
        config = partial(MambaManager.config, prefill_chunk_alignment=alignment)
        model.setattr(MambaManager, "config", config)
        server = Server(replace(HYBRID, block_size=1088), enable_prefix_caching=False, **arguments)
    assert server.scheduler.prefill_chunk_alignment == alignment
    for number, length in enumerate(LENGTHS):
        server.submit(str(number), length, output=100)
    while server.scheduler.has_unfinished_requests():
        server.step()
        assert "declined" not in server.reasons().values()
    return server.now


@pytest.mark.parametrize(
    "knobs", [slots(8) | {"budget": 512}, adaptive(15)], ids=["slots", "adaptive"]
)
def test_chunks_are_planned_on_the_alignment_and_cost_little(knobs, mode, monkeypatch, release):
    if release < (0, 36):
        pytest.skip("this release has no chunk alignment")
    assert played(monkeypatch, 64, **knobs, **mode) < 1.1 * played(monkeypatch, 1, **knobs, **mode)
