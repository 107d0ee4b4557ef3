"""Run a search, and report its outcome whether it ended or was interrupted."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite

from patcher.errors import UserError
from patcher.lab.results import RequestResult
from patcher.lab.results.frontier import point_of
from patcher.lab.results.tuning import CURRENT, DEFAULTS, TUNED, Contender, Tuning, best_of
from patcher.lab.sim.simulator import Simulator
from patcher.lab.sim.tuning.candidate import POLICIES, STOCK_DEFAULTS, Candidate
from patcher.lab.sim.tuning.choice import FASTER, SLOWDOWNS, SLOWER, choose
from patcher.lab.sim.tuning.merit import held_load, holds, merit
from patcher.lab.sim.tuning.rate import MOST_LOAD
from patcher.lab.sim.tuning.search import Search
from patcher.lab.sim.tuning.trials import AS_GIVEN, Conditions, Problem, Trials
from patcher.policy.knobs import CLIENTS_RELY_ON

DEFAULT_RUNS = 48


@dataclass(frozen=True)
class _Verdict:
    shown: dict[str, Candidate]
    slowdowns: tuple[float, ...]
    fragile: Candidate | None


def tune(
    problem: Problem,
    current: Candidate | None,
    simulator: Simulator,
    runs: int,
    *,
    for_a_profile: bool = False,
    keep_requests: bool = False,
    progress: Callable[[], object] = lambda: None,
) -> Tuning:
    """Ctrl-C gives the best so far, unless nothing has run yet. A profile holds no vLLM flags."""
    if problem.objective == "rate" and problem.trace.concurrency:
        raise UserError("under --concurrency the server sets the rate; use --objective goodput")
    if problem.objective == "rate" and not problem.trace.requests[-1].arrival_s:
        raise UserError("all requests arrive at once, so there is no rate to raise")
    trials = Trials(problem, simulator, progress)
    search = Search(trials, current)
    requests: dict[Candidate, list[RequestResult]] = {}

    async def run() -> None:
        await search.run(runs)
        if keep_requests:
            shown = list(set(_judge(search, for_a_profile).shown.values()))
            results = await asyncio.gather(*map(trials.simulate, shown))
            requests.update(zip(shown, results, strict=True))

    interrupted = False
    try:
        asyncio.run(run())
    except KeyboardInterrupt:
        if STOCK_DEFAULTS not in search.proposable():
            raise
        interrupted = True
    return _outcome(search, _judge(search, for_a_profile), requests, interrupted)


def _judge(search: Search, for_a_profile: bool) -> _Verdict:
    trials, finalists = search.trials, search.finalists or search.proposable()
    slowdowns = SLOWDOWNS if search.finalists else SLOWDOWNS[:1]
    current = search.current.knobs if search.current else {}
    promised = {name for name in CLIENTS_RELY_ON if current.get(name)}
    savable = [
        each
        for each in finalists
        if promised <= each.knobs.keys() and not (for_a_profile and each.flags)
    ]
    if not savable:
        raise UserError(f"no setting that keeps {' and '.join(sorted(promised))} has run")
    winner = choose(trials, savable, slowdowns)
    fragile = None if merit(trials, winner).is_as_good(merit(trials, savable[0])) else savable[0]
    roles: dict[str, Candidate | None] = {TUNED: winner}
    for policy in POLICIES:
        own = [each for each in finalists if each.policy == policy]
        if own and policy != winner.policy:
            roles[best_of(policy)] = choose(trials, own, slowdowns)
        elif policy == winner.policy == "stock":
            roles[best_of(policy)] = choose(trials, own, slowdowns) if for_a_profile else winner
    roles |= {DEFAULTS: STOCK_DEFAULTS, CURRENT: search.current}
    shown = {name: c for name, c in roles.items() if c and AS_GIVEN in trials.finished[c]}
    return _Verdict(shown, slowdowns, fragile)


def _outcome(
    search: Search,
    verdict: _Verdict,
    requests: dict[Candidate, list[RequestResult]],
    interrupted: bool,
) -> Tuning:
    trials, problem = search.trials, search.trials.problem
    winner, current = verdict.shown[TUNED], verdict.shown.get(CURRENT)
    trial = trials.finished[winner][AS_GIVEN]
    load = held_load(trials, winner) if problem.objective == "rate" else None
    peak = None if load is None else trials.finished[winner][Conditions(load)].summary["throughput"]

    def contender(candidate: Candidate) -> Contender:
        values = {s: merit(trials, candidate, s).value for s in verdict.slowdowns}
        return Contender(
            summary=trials.finished[candidate][AS_GIVEN].summary,
            results=requests.get(candidate, []),
            policy=candidate.policy,
            knobs=candidate.knobs,
            vllm_flags=candidate.flags,
            value=values[1.0],
            value_if_slower=values.get(SLOWER),
            value_if_faster=values.get(FASTER),
        )

    points = (
        point_of(each.policy, {**each.knobs, **each.flags}, trials.finished[each][AS_GIVEN].summary)
        for each in search.proposable()
        if merit(trials, each).completed >= merit(trials, winner).completed
    )
    return Tuning(
        objective=problem.objective,
        share=problem.share,
        contenders={name: contender(each) for name, each in verdict.shown.items()},
        fragile=contender(verdict.fragile) if verdict.fragile else None,
        meets_targets=holds(problem, trial),
        stretch=trial.stretch if isfinite(trial.stretch) else None,
        unsaturated=load == MOST_LOAD,
        completed_per_s=peak["requests_per_s"] if peak else None,
        current_is_as_good=current is not None
        and merit(trials, current).is_as_good(merit(trials, winner)),
        current_refused=trials.refused.get(search.current) if search.current else None,
        tried=list(filter(None, points)),
        refusals=dict(Counter(trials.refused.values())),
        simulations=trials.simulations,
        interrupted=interrupted,
    )
