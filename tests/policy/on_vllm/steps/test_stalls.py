"""No step goes to a plan that vLLM will not follow, and no prompt waits for work that it lacks."""

import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.interface import PauseState

from patcher.lab.engine.shape import ModelShape
from tests.policy.on_vllm.adaptive.test_adaptive import ROOMY, chatting, prefill
from tests.policy.on_vllm.features.test_classes import until
from tests.policy.on_vllm.harness import Server, adaptive, image
from tests.policy.on_vllm.search.scenarios import TOKENS_PER_GIB

from .test_blocked import with_remote


def test_while_admission_is_paused_the_running_prompts_get_the_step(policy, mode):
    server = Server(scheduling_policy="priority", **policy, **mode)
    server.submit("running", 20_000, priority=1)
    server.step()
    server.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    server.submit("urgent", 9000, priority=0)
    assert [server.step() for _ in range(3)] == [{"running": 4096}] * 3


def test_a_hybrid_prompt_starts_though_the_tier_has_lost_its_hit(policy, mode):
    shape = ModelShape(max_model_len=1024, kv_tokens=1400, block_size=64, hybrid=True)
    server = Server(shape, 128, 1, kv_offloading_size=4000 / TOKENS_PER_GIB, **policy, **mode)
    history = list(range(590))
    for name, length, prefix in (("first", 590, history), ("a", 900, ()), ("b", 900, ())):
        server.submit(name, length, output=3, prefix=prefix)
        server.run()
    server.submit("again", 600, prefix=history)
    server.scheduler.reset_prefix_cache(reset_connector=True)
    server.run(limit=30)
    assert server.finished[-1] == "again"


@pytest.mark.parametrize("text_before", [0, 20])
@pytest.mark.parametrize(("photos", "gap_s"), [(10, 0.05), (200, 0.002)], ids=["a few", "a flood"])
def test_a_video_goes_on_while_photos_wait_for_its_encoder_cache(mode, text_before, photos, gap_s):
    server = chatting(None, **mode)
    prefill(server, "warm-up", 20_000)
    server.give_encoder(16_384)
    start = server.now
    video = server.submit("video", 16_100, mm_features=[image("video", 20, 16_000)])
    sent = 0
    while not video.num_output_tokens:
        while sent < photos and server.now >= start + 0.2 + sent * gap_s:
            server.submit(f"photo {sent}", 1100, mm_features=[image(str(sent), text_before, 1000)])
            sent += 1
        server.step()
        assert server.now - start < 1.5
    until(server, lambda: len(server.finished) == 2 + sent)


def test_a_prompt_that_a_connector_holds_is_ranked_by_what_is_left(mode):
    server = with_remote({"stored": (99_840, False)}, shape=ROOMY, **adaptive(None), **mode)
    for number in range(4):
        server.submit(f"cold {number}", 20_000)
    server.step()
    stored = server.submit("stored", 100_000)
    until(server, lambda: stored.num_output_tokens)
    assert server.finished == ["stored"]


def test_a_connector_is_asked_about_a_waiting_prompt_until_it_answers_once(monkeypatch):
    server = with_remote({"waits": (None, False)}, shape=ROOMY, seqs=1, **adaptive(None))
    server.submit("has the sequence", 100, output=1000)
    server.step()
    connector, asked = server.scheduler.connector, []
    look_up = connector.get_num_new_matched_tokens
    monkeypatch.setattr(
        connector, "get_num_new_matched_tokens", lambda *a: asked.append(a[0]) or look_up(*a)
    )
    waits = server.submit("waits", 5000)
    hand_over = {"kv_transfer_params": {"do_remote_decode": True}}
    server.submit("for a decode node", 5000, extra_args=hand_over)
    for step in range(20):
        if step == 2:
            connector.answers["waits"] = (1024, False)
        server.step()
    assert asked == [waits] * 3


def test_a_short_prompt_passes_a_streamed_turn(mode):
    server = chatting(None, **mode)
    prefill(server, "warm-up", 20_000)
    one_token = SamplingParams(max_tokens=1)
    session = server.submit("session", 100, sampling_params=one_token, resumable=True)
    until(server, lambda: session.status.name == "WAITING_FOR_STREAMING_REQ")
    server.now += 30
    server.add("session", [5] * 60_000, 1, sampling_params=one_token, resumable=True)
    start = server.now
    until(server, lambda: server.now > start + 0.1)
    assert 100 < session.num_computed_tokens < 60_000
    short = server.submit("short", 200)
    until(server, lambda: short.num_output_tokens, seconds=0.1)


def test_a_prompt_whose_stored_prefix_has_gone_waits_for_the_one_that_is_computing_it(mode):
    server = with_remote({"second": (8192, False)}, shape=ROOMY, seqs=2, **adaptive(None), **mode)
    shared = list(range(8192))
    server.submit("has a sequence", 100, output=1000)
    server.submit("first", 30_000, prefix=shared)
    server.step()
    server.submit("second", 8300, prefix=shared)
    server.step()
    server.scheduler.connector.answers["second"] = (0, False)
    server.abort("has a sequence")
    assert sum(step.get("second", 0) for step in server.run()) == 8300 - 8192
