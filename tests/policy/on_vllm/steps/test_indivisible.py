"""Speculative windows, images and a pooling prompt's last token."""

from dataclasses import replace

import pytest
from vllm.pooling_params import PoolingParams
from vllm.v1.outputs import DraftTokenIds

from tests.policy.on_vllm.harness import DENSE, Server, image, slots

NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 3}


def test_a_speculative_window_is_never_cut():
    server = Server(budget=16, seqs=8, **slots(4, 4, 2), speculative_config=dict(NGRAM))
    for name in "abc":
        server.submit(name, 1000)
    server.submit("chat", 4, output=100)
    server.step()
    server.scheduler.update_draft_token_ids(DraftTokenIds(["chat"], [[11, 12, 13, 14, 15]]))
    batch = server.schedule()
    assert batch.tokens == {"a": 4, "b": 3, "c": 3, "chat": 6}
    assert batch.output.scheduled_spec_decode_tokens == {"chat": [11, 12, 13, 14, 15]}


def test_a_fully_cached_prompt_is_admitted_beside_a_prefill_under_speculation(policy):
    server = Server(**policy, speculative_config=dict(NGRAM))
    server.submit("first", 161, prefix=[1] * 161)
    server.run()
    server.submit("long", 27_000)
    server.submit("again", 161, prefix=[1] * 161)
    assert "again" in server.step()


@pytest.mark.parametrize("offset", [0, 10, 2500])
def test_an_image_larger_than_its_share_runs_whole(offset, mode):
    server = Server(**slots(2), disable_chunked_mm_input=True, **mode)
    server.give_encoder(4096)
    server.submit("text", 100_000)
    request = server.submit("photo", 6000, mm_features=[image("cat", offset, 3000)])
    for _ in range(6):
        assert sum(server.step().values()) == 4096
        assert not offset < request.num_computed_tokens < offset + 3000
    assert request.num_computed_tokens == 6000


def test_two_images_that_cannot_share_a_step_take_turns(mode):
    server = Server(**slots(2), disable_chunked_mm_input=True, **mode)
    server.give_encoder(8192)
    for name in "ab":
        features = [image(f"{name}-{i}", 3000 * i, 3000) for i in range(2)]
        server.submit(name, 6000, mm_features=features)
    assert [step for step in server.run() if step] == [{"a": 3000}, {"b": 3000}] * 2


def test_prompts_that_compete_for_the_encoder_cache_all_finish(mode, policy):
    server = Server(budget=512, **policy, **mode)
    server.give_encoder(600)
    for name in "abc":
        features = [image(f"{name}-{i}", 20 + 550 * i, 500) for i in range(3)]
        server.submit(name, 1800, mm_features=features)
    server.run(limit=60)
    assert sorted(server.finished) == ["a", "b", "c"]


def test_a_pooling_prompt_of_the_model_length_gets_its_last_token(mode):
    shape = replace(DENSE, max_model_len=2048)
    server = Server(shape, 1024, **slots(2), runner="pooling", convert="embed", **mode)
    for name in "ab":
        server.submit(name, 2048, sampling_params=None, pooling_params=PoolingParams(task="embed"))
    assert [step for step in server.run(limit=20) if step] == [{"a": 512, "b": 512}] * 4
    assert server.finished == ["a", "b"]
