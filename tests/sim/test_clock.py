import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from patcher.lab.sim.clock import Clock
from patcher.lab.sim.cost import CostModel
from patcher.lab.sim.effects import Effects
from patcher.policy.vllm_view.graphs import Graphs

MS_PER_TOKEN = CostModel(0, 0, 1000, 0, 0)


def batch(*tokens, image_tokens=0):
    return SimpleNamespace(
        tokens=dict(enumerate(tokens)),
        context=[0] * len(tokens),
        total=sum(tokens),
        image_tokens=image_tokens,
        link=None,
        scheduling_s=0.002,
    )


@pytest.mark.parametrize(
    ("effects", "step", "ms"),
    [
        (Effects(), batch(1, 10, image_tokens=5), 11),
        (Effects(prefill_floor_ms=50), batch(1, 10), 50),
        (Effects(prefill_floor_ms=50), batch(1, 1), 2),
        (Effects(per_chunk_ms=3), batch(1, 10, 10), 27),
        (Effects(per_image_token_us=2000), batch(10, image_tokens=5), 20),
    ],
)
def test_effects_add_to_a_steps_time(effects, step, ms):
    assert Clock(MS_PER_TOKEN, effects).launch([step]) == pytest.approx((0, ms / 1e3))


@pytest.mark.parametrize(("launch_ms", "collected_ms"), [(0, 1), (30, 30), (math.inf, 601)])
def test_a_blocking_step_delays_the_output_of_the_step_before(launch_ms, collected_ms):
    clock, times = Clock(MS_PER_TOKEN, Effects(blocking_ms=launch_ms)), []
    clock.launch([batch(1)])
    clock.launch([batch(600)])
    for _ in range(2):
        clock.collect()
        times.append(clock.now * 1e3)
    assert times == pytest.approx([collected_ms, 601])


def with_graphs(effects=None):
    clock = Clock(replace(MS_PER_TOKEN, launch_ms=50), effects)
    clock.graphs = Graphs((8, 16), largest_for_decodes=32)
    return clock


@pytest.mark.parametrize(
    ("step", "ms"),
    [(batch(9), 16), (batch(16), 16), (batch(17), 50), (batch(60), 60), (batch(*[1] * 20), 20)],
)
def test_a_step_is_padded_to_a_graph_or_else_lasts_as_long_as_its_launch(step, ms):
    assert with_graphs().launch([step]) == pytest.approx((0, ms / 1e3))


@pytest.mark.parametrize(("has_workers", "collected_ms"), [(False, 50), (True, 8)])
def test_a_launch_holds_the_engines_thread_unless_it_has_workers(has_workers, collected_ms):
    clock = with_graphs(Effects(has_workers=has_workers))
    clock.launch([batch(8)])
    clock.launch([batch(17)])
    clock.collect()
    assert clock.now * 1e3 == pytest.approx(collected_ms)


def test_the_first_step_compiles_and_so_does_the_first_without_a_graph():
    clock, seconds = with_graphs(Effects(compile_s=3)), []
    for tokens in (8, 8, 60, 60):
        seconds.append(clock.launch([batch(tokens)])[1])
        clock.collect()
    assert seconds == pytest.approx([3, 0.008, 3.05, 0.06])


def test_the_schedulers_own_time_can_be_charged():
    assert with_graphs(Effects(scheduler_cpu=2)).launch([batch(8)]) == pytest.approx((0.004, 0.008))
