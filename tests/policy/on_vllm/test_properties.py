"""Random traffic on the real scheduler. Seeded and quick; `--examples N` searches further."""

import random

import pytest

from . import properties, scenarios
from .playback import Playback
from .search import search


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
        (properties.adaptive_rules_and_bound, scenarios.timed, 8),
        (properties.shared_rules, scenarios.with_a_host_tier, 10),
        (properties.shared_rules, scenarios.with_images, 10),
        (properties.holding_rules, scenarios.with_holding, 5),
        (properties.adaptive_rules, scenarios.with_classes, 20),
        (properties.adaptive_rules, scenarios.timed_with_classes, 3),
        (properties.live_rules, scenarios.with_live_changes, 20),
    ],
)
def test_the_rules_hold(holds, draw, usually, seeds):
    search(holds, draw, seeds(usually))


@pytest.mark.parametrize(
    ("holds", "draw", "seed"),
    [
        # Three loads from the host tier fill the cache, and the first cannot start.
        (properties.shared_rules, scenarios.with_a_host_tier, 7_000_179),
        # A preempted request ends while it waits in a hold.
        (properties.adaptive_rules, scenarios.with_classes, 7_000_323),
    ],
)
def test_rare_scenarios_end_and_leave_nothing_behind(holds, draw, seed):
    search(holds, draw, [seed], only="leak", shrink=False)


def test_with_the_flags_unset_every_step_is_stocks(seeds, stock):
    def steps(scenario, **arguments):
        server = scenario.server(long_prefill_token_threshold=scenario.threshold, **arguments)
        taken = []
        Playback(scenario, server).run(lambda throttled: taken.append(server.schedule(throttled)))
        return [list(batch.tokens.items()) for batch in taken]

    def both_agree(scenario, tally):
        agree = steps(scenario) == steps(scenario, **stock(scenario.overlapped))
        tally.require(agree, "stock: the steps differ")

    search(both_agree, scenarios.crowded, seeds(15))
