import pytest

from patcher.errors import UserError
from patcher.lab.workload import load_trace
from patcher.lab.workload.describe import describe
from patcher.lab.workload.spread import spread
from patcher.lab.workload.waves import find_waves, peak_per_second
from tests.workload.samples import jsonl, load, mooncake, shape


def test_trace_round1():
    trace = load_trace("trace-round1")
    assert [round(r.arrival_s * 1000) for r in trace.requests] == [
        5000 * wave + 25 * i for wave in range(6) for i in range(20)
    ]
    found = describe(trace)
    assert found["synthetic"]
    assert found["prompt_tokens"]["min"] == pytest.approx(12_950, rel=0.005)
    assert found["prompt_tokens"]["max"] == pytest.approx(27_370, rel=0.005)
    assert found["output_tokens"] == spread([200])
    assert found["waves"] == {
        "count": 6,
        "size": spread([20]),
        "spacing_ms": spread([25]),
        "gap_ms": spread([4525]),
    }
    assert (found["conversations"]["count"], found["conversations"]["turns"]) == (20, spread([6]))
    assert found["conversations"]["growth_tokens"]["mean"] == pytest.approx(2885, abs=5)
    assert found["long"] == {"threshold": 8192, "by_whole_length": 120, "by_uncached_length": 1}
    assert found["findings"][0].startswith("All 120 requests exceed 8192")


@pytest.mark.parametrize("seed", range(3))
def test_mixed(seed):
    trace = load_trace("mixed", seed=seed)
    assert sum(16_000 <= r.prompt_tokens <= 64_000 for r in trace.requests) == 40
    assert sum(100 <= r.prompt_tokens <= 1_500 for r in trace.requests) == 360
    assert all(50 <= r.output_tokens <= 250 for r in trace.requests)
    found = describe(trace)
    assert found["requests_per_s"] == pytest.approx(3, rel=0.15)
    assert (found["waves"], found["conversations"]) == (None, None)
    assert found["reusable_prefix"]["share"] == 0


@pytest.mark.parametrize("name", ["mixed", "trace-round1"])
def test_the_seed_decides_a_workload(name):
    assert shape(load_trace(name, seed=1)) == shape(load_trace(name, seed=1))
    assert shape(load_trace(name, seed=1)) != shape(load_trace(name, seed=2))


def test_a_turn_repeats_all_whole_blocks_and_a_system_prompt_is_no_conversation(tmp_path):
    rows = [(1200, [0, 1, 2]), (1300, [0, 3, 4]), (2000, [0, 1, 5, 6])]
    found = describe(load(tmp_path, jsonl(*(mooncake(0, *row) for row in rows))), threshold=1200)
    assert found["conversations"] == {
        "count": 1,
        "turns": spread([2]),
        "growth_tokens": spread([800]),
    }
    assert found["reusable_prefix"]["share"] == pytest.approx((512 + 1024) / 4500, abs=1e-6)
    assert found["long"] == {"threshold": 1200, "by_whole_length": 2, "by_uncached_length": 0}


@pytest.mark.parametrize("arrivals", [[0], [0, 5], [0, 0, 0], [0, 1, 2, 3], [0, 0, 1, 2, 3, 4]])
def test_no_waves(arrivals):
    assert find_waves(arrivals) is None


def test_peak_and_percentiles():
    assert peak_per_second([0, 0.9, 1.0, 1.1, 1.8, 5]) == 4
    assert spread(range(100, 0, -1)) == {"min": 1, "p50": 50, "p95": 95, "max": 100, "mean": 50.5}


def test_selection_starts_at_zero():
    trace = load_trace("trace-round1")
    chosen = trace.select(skip=19, limit=3).scale_time(2)
    assert [(r.id, r.arrival_s) for r in chosen.requests] == [
        ("c19-t0", 0),
        ("c0-t1", 9.05),
        ("c1-t1", 9.1),
    ]
    with pytest.raises(UserError, match="skipping 120 leaves none"):
        trace.select(skip=120)
