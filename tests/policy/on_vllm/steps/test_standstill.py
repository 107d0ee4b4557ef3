"""Prompts that find no KV room are not tried in every step, and lose nothing by it."""

from dataclasses import replace
from unittest import mock

from vllm._prefill.vllm_view.room import Room

from tests.policy.on_vllm.harness import DENSE, UNHURRIED, Server


def full_server(**arguments):
    shape = replace(DENSE, max_model_len=30_000, kv_tokens=30_000)
    server = Server(shape, 16384, **UNHURRIED, **arguments)
    server.submit("resident", 16_000, output=200)
    server.submit("chat", 100, output=200)
    server.step()
    for name in "abc":
        server.submit(name, 15_000)
    for _ in range(3):
        server.step()
    return server


def test_they_are_tried_now_and_then_and_keep_their_reason(mode):
    server = full_server(**mode)
    with mock.patch.object(Room, "try_reserve", autospec=True, side_effect=Room.try_reserve) as ask:
        for _ in range(32):
            server.step()
            assert server.reasons() == dict.fromkeys("abc", "kv_room")
    assert 0 < ask.call_count <= 3 * 4


def test_a_new_prompt_that_fits_starts_at_once(mode):
    server = full_server(**mode)
    server.abort("c")
    server.submit("small", 1000)
    assert "small" in server.step()


def test_room_is_taken_in_the_step_after_it_is_freed():
    server = full_server()
    server.abort("resident")
    assert "a" in server.step()
