"""Random traffic on the real scheduler. Seeded and quick; `--examples N` searches further."""

import random

import pytest

from . import properties, scenarios
from .playback import Playback
from .search import Tally, search
from .test_upstream_faults import OLD_RUNNER_GONE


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
        (properties.adaptive_rules, scenarios.timed_without_a_target, 8),
        (properties.holding_rules, scenarios.classes_without_a_target, 15),
        (properties.adaptive_rules, scenarios.with_a_flood, 3),
        (properties.shared_rules, scenarios.with_a_host_tier, 10),
        (properties.shared_rules, scenarios.with_images, 10),
        (properties.shared_rules, scenarios.crowded_on_a_gpu, 10),
        (properties.graph_rules, scenarios.timed_on_a_gpu, 8),
        (properties.holding_rules, scenarios.with_holding, 5),
        (properties.adaptive_rules, scenarios.with_classes, 20),
        (properties.adaptive_rules, scenarios.timed_with_classes, 3),
        (properties.tenant_rules, scenarios.with_tenants, 12),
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


SLOTS, ADAPTIVE = properties.slots_rules, properties.adaptive_rules
RARE = {
    "output lands after a preemption": (SLOTS, scenarios.crowded, 886_288_553),
    "every slot may be long": (SLOTS, scenarios.with_a_drafter, 778_622_228),
    "one token is not padded": (SLOTS, scenarios.with_a_drafter, 9_000_619),
    "a window goes unused": (ADAPTIVE, scenarios.with_a_drafter, 9_001_305),
    "vLLM cuts at a junction": (ADAPTIVE, scenarios.with_a_drafter, 682_190_618),
    "the learned depth changes": (ADAPTIVE, scenarios.crowded, 7_000_078),
    "the first in line waits for a prefix": (ADAPTIVE, scenarios.crowded, 9_000_448),
    "a prefix's only waiter is aborted": (ADAPTIVE, scenarios.with_classes, 7_000_007),
    "one becomes ready in a standstill": (ADAPTIVE, scenarios.crowded, 9_000_192),
    "flex work in a pipeline": (ADAPTIVE, scenarios.with_classes, 9_000_546),
    "the same, with a prompt waiting": (ADAPTIVE, scenarios.with_classes, 9_002_064),
    "the tier lacks a state": (properties.shared_rules, scenarios.with_a_host_tier, 7_000_084),
    "held prompts keep falling due": (properties.holding_rules, scenarios.with_holding, 9_000_288),
    "the overdue shares a prefix": (properties.holding_rules, scenarios.with_holding, 270_272_440),
}


@pytest.mark.parametrize(("holds", "draw", "seed"), RARE.values(), ids=RARE)
def test_the_rules_hold_in_rare_scenarios(holds, draw, seed):
    holds(draw(random.Random(seed)), Tally())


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

    search(both_agree, scenarios.crowded, [976_428_215, *seeds(15)])
