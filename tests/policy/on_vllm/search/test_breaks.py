"""A deliberate break of each rule, to show that the referee can fail."""

import dataclasses
import itertools

import pytest
from vllm._prefill import slots
from vllm._prefill.adaptive import order, planner
from vllm._prefill.features import classes, sessions, shedding, tenants
from vllm._prefill.guard.policy import GuardedPolicy
from vllm._prefill.step import admission, policy, stats, step
from vllm._prefill.vllm_view import room

from patcher.lab.engine.shape import ModelShape

from .properties import adaptive_rules, holding_rules, live_rules, slots_rules, tenant_rules
from .scenarios import (
    Arrival,
    Scenario,
    crowded,
    timed,
    timed_without_a_target,
    with_a_drafter,
    with_a_flood,
    with_classes,
    with_holding,
    with_live_changes,
    with_tenants_backlogs,
)
from .search import search


def returns(value):
    return lambda _: lambda *_, **__: value


def becomes(value):
    return lambda _: value


def whole_budget(_):
    return lambda scheduler, budget, decodes: budget


def no_room_for_drafts(left_over):
    return lambda scheduler, budget, decodes: left_over(
        scheduler, budget, decodes._replace(tokens=decodes.requests)
    )


def one_more_slot(build):
    return lambda self, config: build(
        self,
        dataclasses.replace(config, max_num_partial_prefills=config.max_num_partial_prefills + 1),
    )


def newest_first(key):
    return lambda request, by_priority: (-key(request, by_priority)[-1],)


def first_takes_all(_):
    return lambda self, batch, admission, sharing: self._top_up(batch, sharing)


def no_rotation(_):
    def round_down_and_stop(self, batch, chunks):
        if any(chunk.num_new_tokens for chunk in batch.chunks):
            batch.budget = 0

    return round_down_and_stop


def no_priorities(rank):
    return lambda *given: (rank(*given)[0], 0)


def first_come(_):
    return lambda wait, work_left_s: wait.since


def never_ages(_):
    return lambda wait, work_left_s: work_left_s


def longer_by(factor):
    def sabotage(size):
        return lambda model, chunk, budget, work, limit, waiters: size(
            model, chunk, budget, work, limit._replace(seconds=factor * limit.seconds), waiters
        )

    return sabotage


def always_gives_way(limit_for):
    def longer(*arguments):
        limit = limit_for(*arguments)
        return limit._replace(seconds=2 * limit.seconds, growth="wait")

    return longer


def keeps_every_record(record):
    def keep(self, done):
        vars(self).setdefault("records", []).append(done)
        record(self, done)

    return keep


def flex_first(rank):
    return lambda *given: (-rank(*given)[0], rank(*given)[1])


def preempts_anyone(_):
    return lambda self, *_: [r for r in self._scheduler.running if not r.is_prefill_chunk][:1]


def drops_the_queue(_):
    return lambda self: self._swap_queue(self._stock_queue)


def with_one_that_cannot_fit(rng):
    arrivals = (Arrival(600, 40), Arrival(900, 1, step=12), Arrival(50, 1, step=15, priority=1))
    return Scenario(ModelShape(1024, 1024), rng.choice([70, 257]), 16, arrivals, by_priority=True)


def where(draw, is_wanted):
    """Spends the search on the scenarios in which a rule is at stake."""
    return lambda rng: next(filter(is_wanted, map(draw, itertools.repeat(rng))))


SLOTS, DRAFTS = (slots_rules, crowded), (slots_rules, with_a_drafter)
ADAPTIVE, TIMED = (adaptive_rules, crowded), (adaptive_rules, timed)
HYBRID = (slots_rules, where(crowded, lambda s: s.shape.hybrid))
TIGHT = (adaptive_rules, with_one_that_cannot_fit)
HOLDING, CLASSES = (holding_rules, with_holding), (adaptive_rules, with_classes)
LIVE = (live_rules, with_live_changes)
TENANTS = (tenant_rules, with_tenants_backlogs)
SHEDDING = (adaptive_rules, where(with_classes, lambda s: s.shed_late))
STARVING = (adaptive_rules, with_a_flood)
UNTARGETED = (adaptive_rules, timed_without_a_target)
BREAKS = [
    ("decodes first", SLOTS, step, "prefill_budget", whole_budget),
    ("decodes first", DRAFTS, step, "prefill_budget", no_room_for_drafts),
    ("limits", SLOTS, slots.Slots, "__init__", one_more_slot),
    ("order: not first come", SLOTS, slots, "first_come", newest_first),
    ("shares", SLOTS, slots.Slots, "_share_evenly", first_takes_all),
    ("rotation: a block idled", HYBRID, slots.Slots, "_rotate", no_rotation),
    ("prefix", SLOTS, admission.Admission, "_prefix_deferral", returns(None)),
    ("room", SLOTS, room.Room, "try_reserve", returns(True)),
    ("leak", SLOTS, stats.Stats, "record", keeps_every_record),
    ("order: priority", ADAPTIVE, classes.Classes, "rank", no_priorities),
    ("order: least work", TIMED, order, "due", first_come),
    ("use: a prompt that fits", TIGHT, planner.Adaptive, "lets_smaller_pass", becomes(False)),
    ("use: budget and time", TIMED, planner, "size_chunk", longer_by(0.5)),
    ("use: budget and time", UNTARGETED, planner, "size_chunk", longer_by(0.5)),
    ("target", TIMED, planner, "size_chunk", longer_by(2)),
    ("cap: the_learned", TIMED, planner, "size_chunk", longer_by(1.2)),
    ("target: gave way", TIMED, planner, "step_limit", always_gives_way),
    ("size", UNTARGETED, planner, "size_chunk", longer_by(4)),
    ("overdue: passed", STARVING, order, "due", never_ages),
    ("overdue: its room", STARVING, room.Room, "keep_for", returns(True)),
    ("held", HOLDING, sessions.Sessions, "_wait_is_over", returns(False)),
    ("order: flex last", CLASSES, classes.Classes, "rank", flex_first),
    ("preempted", CLASSES, classes.Classes, "to_preempt", preempts_anyone),
    ("refused", CLASSES, policy.PrefillPolicy, "refusal", returns(1.0)),
    ("shares: not by weight", TENANTS, tenants.Tenants, "_weight", returns(1.0)),
    ("refused: by an idle", SHEDDING, shedding.Shedding, "refusal", returns(1.0)),
    ("stalled", LIVE, GuardedPolicy, "hand_back", drops_the_queue),
]


@pytest.mark.parametrize(
    ("complaint", "run", "owner", "name", "sabotage"), BREAKS, ids=[row[0] for row in BREAKS]
)
def test_a_deliberate_break_is_caught(complaint, run, owner, name, sabotage, monkeypatch):
    monkeypatch.setattr(owner, name, sabotage(getattr(owner, name)))
    with pytest.raises(AssertionError, match=f"^{complaint}"):
        for first in range(0, 200, 5):
            search(*run, range(first, first + 5), only=complaint, shrink=False)
