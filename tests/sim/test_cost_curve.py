import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.quality.regret.draws import Experts, draw, jobs_for
from patcher.errors import UserError
from patcher.lab.sim.calibration.fit_recordings import fit_recordings
from patcher.lab.sim.cost_file import CostFile, load_cost_file, save_cost_file
from patcher.lab.sim.curve import Curve
from patcher.lab.sim.machines import find_machine, reshaped

STEPS = Path(__file__).parents[3] / "shared/data/steps"
MANUAL = Path(__file__).parents[2] / "docs/cost-model.md"
TABLE = '{"50": 20, "2": 4, "100": 19, "1000": 30}'
TEXT = f"""{{
 "step_ms_by_tokens": {TABLE},
 "ns_per_query_key_pair": 2,
 "ns_per_cached_token_read": 100,
 "kv_tokens": 80008
}}"""


@pytest.fixture
def load(tmp_path):
    def load(text=TEXT):
        (tmp_path / "steps.json").write_text(text)
        return find_machine(str(tmp_path / "steps.json"))

    return load


@pytest.mark.parametrize(
    ("tokens", "ms"), [(1, 4), (2, 4), (14, 8), (50, 20), (75, 19.5), (1000, 30), (3000, 90)]
)
def test_the_time_inside_and_outside_the_table(load, tokens, ms):
    assert load().cost.curve.ms_at(tokens) == pytest.approx(ms)


def test_a_step_adds_overhead_and_each_requests_attention(load):
    seconds = load().cost.step_seconds([1, 999], [9999, 1500.5])
    assert seconds == pytest.approx((1.5 + 30 + 1 + 3.996) / 1e3)


def test_a_slower_machine_is_slower_at_every_size(load):
    cost = load().cost
    for step in (([1], [0]), ([70, 1], [500, 9000]), ([5000], [0])):
        assert cost.scaled(3).step_seconds(*step) == pytest.approx(3 * cost.step_seconds(*step))


@pytest.mark.parametrize(("kv_tokens", "length"), [(80_008, 80_000), (420_000, 131_072)])
def test_what_the_file_leaves_out_lets_vllm_start(load, kv_tokens, length):
    machine = reshaped(load(TEXT.replace("80008", str(kv_tokens))))
    assert (machine.name, machine.default_budget) == ("steps", 8192)
    assert (machine.shape.kv_tokens, machine.shape.max_model_len) == (kv_tokens, length)


def test_a_saved_curve_round_trips(load, tmp_path):
    machine = load()
    file = CostFile(replace(machine, cost=machine.cost.scaled(1 / 3))).rounded()
    assert file.machine.cost.curve == Curve((2, 50, 100, 1000), (1.333, 6.667, 6.333, 10))
    save_cost_file(file, tmp_path / "cost.yaml")
    assert load_cost_file(tmp_path / "cost.yaml") == file
    assert load(json.dumps(file.as_document())) == file.machine


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("by_tokens", "by_token", "unknown field `step_ms_by_token`"),
        (' "ns_per_query_key_pair": 2,\n', "", "missing required field `ns_per_query_key_pair`"),
        ("80008", "0", ">= 1 - at .*kv_tokens"),
        (TABLE, "[4, 20]", "got `array` - at .*step_ms_by_tokens"),
        (TABLE, '{"1": 4}', "length >= 2 - at .*step_ms_by_tokens"),
        ('"50"', '"0"', ">= 1 - at `key` in .*step_ms_by_tokens"),
        ('"50"', '"1.5"', "Expected `int`.*`key` in .*step_ms_by_tokens"),
        ('"50"', '"02"', "line 2 sets '2' a second time"),
        *((": 20", bad, "> 0.0 - at .*step_ms_by_tokens") for bad in (": 0", ": -1", ": NaN")),
        ("\n}", "", "not valid"),
    ],
)
def test_a_bad_curve_is_refused(load, old, new, message):
    with pytest.raises(UserError, match=message):
        load(TEXT.replace(old, new))


def test_a_fit_scales_a_curve_and_keeps_its_shape(load):
    start, sizes = load(), (1, 50, 400, 1000)
    truth = replace(start.cost, curve=start.cost.curve.scaled(1.5))
    replayer = SimpleNamespace(
        recordings=[],
        figures=[SimpleNamespace(statistic="mean", metric="ttft")] * len(sizes),
        ratios=lambda on: [on.cost.alone_seconds(n) / truth.alone_seconds(n) for n in sizes],
    )
    cost, errors = fit_recordings(replayer, start)
    assert errors["mean_ttft"] < 0.03
    assert cost.curve.ms == pytest.approx(truth.curve.ms, rel=0.06)


def test_the_manuals_example_loads(load):
    [example] = re.findall(r"(?s)```json\n(.*?)```", MANUAL.read_text())
    assert load(example).cost.curve


@pytest.mark.skipif(not STEPS.is_dir(), reason=f"needs the measured curves in {STEPS}")
def test_the_bounds_experts_can_follow_a_measured_moe_curve():
    measured = find_machine(str(STEPS / "h100_qwen3-30b-a3b.json")).cost
    alike = {"weight_read_ms": 20, "overhead_ms": 1.5, "token_cost": 1.4}
    drawn = jobs_for(replace(draw(0), **alike, experts=Experts(0.15, 50))).stock.machine.cost
    for tokens in (1, 4, 16, 48, 256, 1024, 8192):
        expected = measured.layers_seconds(tokens, 1)
        assert drawn.layers_seconds(tokens, 1) == pytest.approx(expected, rel=0.25)
