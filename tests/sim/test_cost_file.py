import re
from dataclasses import replace
from pathlib import Path

import pytest

from patcher.errors import UserError
from patcher.lab.sim.cost import REFERENCE, REFERENCE_HYBRID
from patcher.lab.sim.cost_file import CostFile, load_cost_file, save_cost_file
from patcher.lab.sim.estimate.gpus import GPUS

TEXT = CostFile(REFERENCE).as_yaml()
MANUAL = Path(__file__).parents[2] / "docs/cost-model.md"


def load(tmp_path, text):
    (tmp_path / "cost.yaml").write_bytes(text.encode())
    return load_cost_file(tmp_path / "cost.yaml")


def test_a_file_round_trips_and_is_replaced_only_when_asked(tmp_path):
    machine = replace(REFERENCE_HYBRID, name="no: 1e3 #\n\u00e9", default_budget=2048)
    machine = replace(machine, kv_bytes_per_token=512, host_link_gb_per_s=1.5)
    file, path = CostFile(machine, {"model": "null"}, {"decode": 1e-5}), tmp_path / "cost.yaml"
    save_cost_file(file, path)
    with pytest.raises(UserError, match="exists"):
        save_cost_file(CostFile(REFERENCE), path)
    assert load_cost_file(path) == file
    save_cost_file(CostFile(REFERENCE), path, overwrite=True)
    assert load_cost_file(path).machine == REFERENCE


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("dense", [0.01501847537, 0.23342216891, 1.5367799999999998]),
        ("experts", [0.01243725471, 0.04597442733000001, 0.29016000000000003]),
    ],
)
def test_a_file_from_the_last_release_gives_the_times_that_it_gave(name, seconds):
    cost = load_cost_file(
        Path(__file__).parent / "cost_files_887602f" / f"{name}.yaml"
    ).machine.cost
    steps = (cost.step_seconds([1] * 7, [900] * 7), cost.step_seconds([1, 3000], [50000, 8192]))
    assert [*steps, cost.alone_seconds(20000)] == seconds


def test_a_file_as_a_person_writes_it(tmp_path):
    text = re.sub(r".*(: 0\.0|\{\}|false)\n?", "", TEXT).replace("24.6", "246e-1  # measured")
    text = text.replace("420000", "420_000").replace("1.5", "+.15e1")
    text = "\ufeff" + text.replace("\n", "\r\n")
    assert load(tmp_path, text).machine == REFERENCE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 3", "format: 4\nnovelty: 1", "reads only formats 1 to 3"),
        ("format: 3", "", "missing required field `format`"),
        ("per_token_us: 24.6", "per_token_ms: 24.6", "unknown field `per_token_ms` - at .*cost"),
        ("  weight_read_ms: 5.7\n", "", "missing required field `weight_read_ms` - at .*cost"),
        ("24.6", "-1", ">= 0.0 - at .*cost.per_token_us"),
        ("24.6", "nan", ">= 0.0 - at .*cost.per_token_us"),
        ("24.6", "[1]", "got `array` - at .*cost.per_token_us"),
        ("block_size: 16", "block_size: 0", ">= 1 - at .*shape.block_size"),
        (
            "block_size: 16",
            "block_size: 16\n  block_size: 32",
            "line 21 sets 'block_size' a second time",
        ),
        ("per_s: 25.0", "per_s: 0", "> 0.0 - at .*host_link_gb_per_s"),
        ("by_sequences", "all", "Invalid enum value.*cuda_graphs"),
        ("false", "maybe", "Expected `bool`.*shape.hybrid"),
        ("name: reference", "name: [", "not valid YAML"),
        ("source: {}", "source: &a {b: *a}", "Expected `str`.*source"),
        (TEXT, "", "must hold"),
        (TEXT, "#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, TEXT.replace(old, new))


def test_the_manual_has_a_valid_example_and_every_coefficient_and_gpu(tmp_path):
    manual = MANUAL.read_text()
    [example] = re.findall(r"(?s)```yaml\n(.*?)```", manual)
    assert load(tmp_path, example).fit_error
    names = (*REFERENCE.cost.coefficients, "step_ms_by_tokens", *GPUS)
    assert [name for name in names if f"`{name}`" not in manual] == []
