"""The manual and .env.example stay in step with the tables in the code."""

import re

import pytest
import yaml

from patcher.serve.knobs.profiles import load_profile, shipped_profiles
from patcher.serve.launch.plan import SETTABLE, plan_launch
from tests.launch.helpers import ROOT, VARIABLES

KEYS = {knob.name for knob in SETTABLE}
MANUAL = (ROOT / "docs/configuration.md").read_text()
ROWS = [
    [cell.strip().strip("`") for cell in line.strip("|").split("|")]
    for line in MANUAL.splitlines()
    if line.startswith("|")
]


@pytest.mark.parametrize("knob", SETTABLE, ids=lambda knob: knob.name)
def test_the_manual_describes(knob):
    assert [knob.variable, knob.flag, knob.meaning] in [row[:3] for row in ROWS]


@pytest.mark.parametrize("name", shipped_profiles())
def test_the_manual_shows_the_profile(name):
    [header] = [row for row in ROWS if row[0] == "Key"]
    shown = {row[0]: row[header.index(name)] for row in ROWS if row[0] in KEYS}
    values = load_profile(name)
    assert {key: cell for key, cell in shown.items() if cell} == {
        knob.name: str(value) for knob, value in values.items()
    }


def test_compose_the_example_and_the_manual_list_the_same_variables():
    compose = "".join(path.read_text() for path in (ROOT / "compose").glob("*.yaml"))
    in_compose = {*re.findall(r"\$\{(\w+)", compose), *re.findall(r"(?m)^ +([A-Z_]+):$", compose)}
    in_example = set(re.findall(r"(?m)^#(\w+)=", (ROOT / ".env.example").read_text()))
    in_manual = {row[0] for row in ROWS if re.fullmatch(r"[A-Z_\d]+", row[0])}
    in_manual.update(re.findall(r"(?m)^\| `([A-Z_]+)` \|", (ROOT / "docs/gaudi.md").read_text()))
    in_compose -= {f"REPLICA_{number}_GPUS" for number in range(3, 9)}
    assert in_compose == in_example == in_manual >= VARIABLES


def test_the_kubernetes_example_starts_the_policy_and_drains():
    manifest = (ROOT / "examples/kubernetes.yaml").read_text()
    pod = yaml.safe_load(manifest)["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert "command" not in container
    environ = {entry["name"]: entry["value"] for entry in container["env"] if "value" in entry}
    assert plan_launch(container.get("args", []), environ).settings.policy == "adaptive"
    assert pod["terminationGracePeriodSeconds"] > int(environ["SHUTDOWN_TIMEOUT"])


@pytest.mark.parametrize("chart", ["production-stack", "llm-d-modelservice"])
def test_a_helm_example_spells_out_the_adaptive_profile(chart):
    words = re.findall(r"(?m)^ +- (--\S+)$", (ROOT / f"examples/helm/{chart}.yaml").read_text())
    expected = [f"{knob.flag}={value}" for knob, value in load_profile("adaptive").items()]
    assert words == expected
