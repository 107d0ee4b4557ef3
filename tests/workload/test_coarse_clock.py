import json
import random
from itertools import accumulate

import pytest

from patcher.lab.workload import load_trace


def poisson_ms(rate, count=600):
    rng = random.Random(1)
    return list(accumulate(rng.expovariate(rate) * 1000 for _ in range(count)))


def load(tmp_path, times_ms, **options):
    path = tmp_path / "trace.jsonl"
    rows = (
        {"timestamp": time, "input_length": 1 + row, "output_length": 1}
        for row, time in enumerate(times_ms)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return load_trace(str(path), **options)


@pytest.mark.parametrize(("rate", "tick_ms"), [(3, 3000), (0.5, 1000), (40, 100), (0.2, 60_000)])
def test_a_coarse_clock_is_spread_inside_its_ticks(tmp_path, rate, tick_ms):
    ticks = [int(time // tick_ms) for time in poisson_ms(rate)]
    times = [tick * tick_ms - (tick % 3 == 2) for tick in ticks]  # As Mooncake's: 0, 3000, 5999.
    spread, raw = load(tmp_path, times), load(tmp_path, times, raw_times=True)
    assert f"ticks every {tick_ms / 1000:g} s" in spread.notes[-1]
    assert not any("tick" in note for note in raw.notes)
    assert len({request.arrival_s for request in spread.requests}) == len(times)
    for moved, logged in zip(spread.requests, raw.requests, strict=True):
        assert moved.prompt_tokens == logged.prompt_tokens
        assert 0 <= moved.arrival_s - logged.arrival_s < tick_ms / 1000


@pytest.mark.parametrize(
    "times",
    [
        pytest.param([0] * 50, id="all at once"),
        pytest.param([5000 * (row // 20) for row in range(390)], id="equal waves"),
        pytest.param([0, 0, 0, 3000, 3000, 6000], id="too few to tell"),
        pytest.param([int(time) for time in poisson_ms(900)], id="a busy millisecond clock"),
        pytest.param([1000 * row for row in range(50)], id="one a second"),
        pytest.param(
            [int(t) for row, t in enumerate(poisson_ms(0.1, 30)) for _ in range(1 + row % 9)],
            id="bursts at any time",
        ),
        pytest.param(
            [1000 * row**2 for row in range(20) for _ in range(1 + row % 9)],
            id="bursts far apart on whole seconds",
        ),
    ],
)
def test_other_times_are_kept(tmp_path, times):
    trace, raw = load(tmp_path, times), load(tmp_path, times, raw_times=True)
    assert (trace.requests, trace.notes) == (raw.requests, raw.notes)
