"""Faults of older releases that splitting prompts makes likelier."""

import ast
import importlib.util
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.v1.request import RequestStatus

from tests.policy.on_vllm.harness import DENSE, HYBRID, Server, adaptive, eagle, image, slots
from tests.policy.on_vllm.steps.test_blocked import arrived, with_remote

POLICIES = pytest.mark.parametrize(
    "knobs", [{}, slots(4), adaptive()], ids=["stock", "slots", "adaptive"]
)
BLOCK = 1056
OLD_RUNNER_GONE = (0, 34)


def chunk_ends_of_two_images(**arguments):
    server = Server(replace(HYBRID, block_size=BLOCK), 8192, **arguments)
    server.give_encoder(16_384)
    server.submit("a", 23_700, mm_features=[image("1", 20, 11_800), image("2", 11_822, 11_800)])
    return list(np.cumsum([step["a"] for step in server.run(limit=200) if step]))


@POLICIES
def test_two_images_that_do_not_fit_the_encoder_cache_together(knobs, mode):
    ends = chunk_ends_of_two_images(**knobs, **mode)
    assert [end for end in ends if end % BLOCK] == [11_822, 23_700]
    assert ends[ends.index(11_822) + 1] == 12 * BLOCK


def test_stock_is_stuck_between_the_images_until_it_is_fixed(stock, release):
    if release >= (0, 28):
        assert chunk_ends_of_two_images(**stock()) == chunk_ends_of_two_images()
    else:
        with pytest.raises(AssertionError, match="stalled"):
            chunk_ends_of_two_images(**stock())


def first_chunk_of_b(tokens_left, shape=HYBRID, length=500, **arguments):
    """`a` leaves `b` only the end of a step's budget."""

    def no_alignment(config):
        config.cache_config.mamba_cache_mode = "none"

    server = Server(shape, 256, enable_prefix_caching=False, adjust=no_alignment, **arguments)
    server.submit("a", server.scheduler.max_num_scheduled_tokens - tokens_left)
    server.submit("b", length)
    return next(step["b"] for step in server.run() if "b" in step)


def test_a_first_chunk_of_one_token_waits_for_the_next_step(stock, release):
    assert first_chunk_of_b(1, **stock()) == 1
    assert first_chunk_of_b(1) == (1 if release >= OLD_RUNNER_GONE else 256)
    assert first_chunk_of_b(2) == 2
    assert first_chunk_of_b(1, length=1) == 1
    assert first_chunk_of_b(1, shape=DENSE) == 1


@pytest.mark.parametrize("speculation", [{}, eagle()], ids=["plain", "eagle"])
@POLICIES
def test_no_first_chunk_has_the_size_of_a_decode(knobs, speculation, release):
    if not knobs and release >= OLD_RUNNER_GONE:
        pytest.skip("stock is left alone")
    sizes = {first_chunk_of_b(left, **knobs, **speculation) for left in (1, 4)}
    assert not sizes & ({1, 4} if speculation else {1})


def test_a_prompt_starts_even_if_no_chunk_may_be_larger(release):
    # It waits until it is alone, and from 0.31.0 the threshold is then lifted.
    expected = 3 if (0, 31) <= release < OLD_RUNNER_GONE else 1
    assert first_chunk_of_b(250, length=3, long_prefill_token_threshold=1) == expected


def test_a_hybrid_models_prefill_is_kept_from_the_graph_for_decodes(release):
    """The runner needs a GPU, so this evaluates what it passes to the graph's dispatcher."""
    if release >= OLD_RUNNER_GONE:
        pytest.skip("this release has only the new model runner")
    source = Path(importlib.util.find_spec("vllm.v1.worker.gpu_model_runner").origin).read_text()
    nodes = ast.walk(ast.parse(source))
    step = next(node for node in nodes if getattr(node, "name", "") == "execute_model")
    (forced,) = [n.value for n in ast.walk(step) if getattr(n, "arg", "") == "force_uniform_decode"]

    def choice(computed, is_hybrid=True):
        batch = SimpleNamespace(
            num_computed_tokens_cpu=np.array(computed), num_prompt_tokens=np.array([9, 9, 9])
        )
        runner = SimpleNamespace(
            input_batch=batch, model_config=SimpleNamespace(is_hybrid=is_hybrid)
        )
        return eval(ast.unparse(forced), {"self": runner, "num_reqs": 2})

    assert choice([12, 5, 0]) is False
    assert choice([12, 9, 0]) is None
    assert choice([12, 5, 0], is_hybrid=False) is None


@POLICIES
def test_a_client_may_leave_during_its_prompt_with_the_host_tier_on(knobs):
    server = Server(DENSE, 1024, kv_offloading_size=16, **knobs)
    server.submit("leaves", 5000)
    server.step()
    server.scheduler.finish_requests("leaves", RequestStatus.FINISHED_ABORTED)
    stays = server.submit("stays", 500)
    server.run()
    assert stays.is_finished()


def served_behind_a_loaded_prompt(order, **arguments):
    """`first` goes before `loaded`, and lacks the room that it holds."""
    shape = replace(DENSE, max_model_len=30_000, kv_tokens=30_000)
    answers = {"first": (None, False), "loaded": (16_000, True)}  # One look-up takes a while.
    server = with_remote(answers, shape=shape, scheduling_policy=order, **arguments)
    server.submit("first", 20_000, priority=0)
    server.submit("loaded", 16_100, priority=1)
    server.step(**arrived("loaded"))
    del answers["first"]
    server.run(limit=200)
    return server.finished


@pytest.mark.parametrize("knobs", [{}, adaptive()], ids=["stock", "adaptive"])
@pytest.mark.parametrize("order", ["fcfs", "priority"])
def test_a_loaded_prompt_passes_one_that_needs_its_room(order, knobs):
    assert served_behind_a_loaded_prompt(order, **knobs) == ["loaded", "first"]


@pytest.mark.parametrize("order", ["fcfs", "priority"])
def test_stock_hangs_behind_a_loaded_prompt_until_it_is_fixed(order, stock, release):
    if release >= (0, 31):
        assert served_behind_a_loaded_prompt(order, **stock()) == ["loaded", "first"]
    else:
        with pytest.raises(AssertionError, match="stalled"):
            served_behind_a_loaded_prompt(order, **stock())
