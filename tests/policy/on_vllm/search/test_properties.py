"""Random traffic on the real scheduler. Seeded and quick; `--examples N` searches further."""

import random
from pathlib import Path

import pytest
import yaml

from tests.policy.on_vllm.backports.test_upstream_faults import OLD_RUNNER_GONE

from . import properties, scenarios
from .playback import Playback
from .scenarios import Scenario
from .search import Tally, search

REGRESSIONS = yaml.safe_load(Path(__file__).with_name("regressions.yaml").read_text())
STOCKS_STEPS = "stocks_steps"


@pytest.fixture
def seeds(pytestconfig):
    examples = pytestconfig.getoption("--examples")
    first = random.randrange(10**9) if examples else 0
    return lambda usually: range(first, first + (examples or usually))


@pytest.mark.parametrize(
    ("holds", "draw", "usually"),
    [
        (properties.slots_rules, scenarios.crowded, 45),
        (properties.slots_rules, scenarios.with_a_drafter, 15),
        (properties.slots_rules, scenarios.with_a_drain, 8),
        (properties.adaptive_rules, scenarios.crowded, 25),
        (properties.adaptive_rules, scenarios.with_a_drafter, 12),
        (properties.adaptive_rules, scenarios.with_a_drain, 8),
        (properties.adaptive_rules, scenarios.timed, 8),
        (properties.adaptive_rules, scenarios.timed_with_a_drafter, 3),
        (properties.adaptive_rules, scenarios.timed_without_a_target, 8),
        (properties.holding_rules, scenarios.classes_without_a_target, 15),
        (properties.adaptive_rules, scenarios.with_a_flood, 3),
        (properties.shared_rules, scenarios.with_a_host_tier, 10),
        (properties.shared_rules, scenarios.with_images, 10),
        (properties.video_rules, scenarios.with_a_video_among_photos, 6),
        (properties.shared_rules, scenarios.crowded_on_a_gpu, 10),
        (properties.graph_rules, scenarios.timed_on_a_gpu, 8),
        (properties.holding_rules, scenarios.with_holding, 5),
        (properties.adaptive_rules, scenarios.with_classes, 20),
        (properties.adaptive_rules, scenarios.timed_with_classes, 3),
        (properties.tenant_rules, scenarios.with_tenants, 12),
        (properties.tenant_rules, scenarios.with_tenants_backlogs, 3),
        (properties.live_rules, scenarios.with_live_changes, 20),
    ],
)
def test_the_rules_hold(holds, draw, usually, seeds):
    search(holds, draw, seeds(usually))


@pytest.mark.parametrize("name", [n for n, r in REGRESSIONS.items() if r["holds"] != STOCKS_STEPS])
def test_the_rules_hold_where_they_once_broke(name):
    regression = REGRESSIONS[name]
    holds = getattr(properties, regression["holds"])
    holds(Scenario.written_as(regression["scenario"]), Tally(regression.get("only", "")))


def test_with_the_flags_unset_every_step_is_stocks(seeds, stock, release):
    def steps(scenario, **arguments):
        server = scenario.server(long_prefill_token_threshold=scenario.threshold, **arguments)
        taken = []
        Playback(scenario, server).run(lambda throttled: taken.append(server.schedule(throttled)))
        return taken

    def starts_with_one_token(batch):
        """The fault that `one-token-start` mends. The runs part there."""
        chunks = zip(batch.tokens.values(), batch.context, batch.samples, strict=True)
        return (1, 0, False) in chunks

    def both_agree(scenario, tally):
        ours, theirs = steps(scenario), steps(scenario, **stock(scenario.overlapped))
        end = None
        if scenario.shape.hybrid and release < OLD_RUNNER_GONE:
            end = next((n for n, batch in enumerate(theirs) if starts_with_one_token(batch)), None)
        ours, theirs = ([list(b.tokens.items()) for b in run[:end]] for run in (ours, theirs))
        tally.require(ours == theirs, "stock: the steps differ")

    for regression in REGRESSIONS.values():
        if regression["holds"] == STOCKS_STEPS:
            both_agree(Scenario.written_as(regression["scenario"]), Tally())
    search(both_agree, scenarios.crowded, seeds(15))
