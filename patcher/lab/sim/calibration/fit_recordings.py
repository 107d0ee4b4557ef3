"""Fits the coefficients by replaying recorded runs on vLLM's real scheduler."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean, median

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.results.record import RequestResult
from patcher.lab.sim.calibration.recordings import Figure, Recording
from patcher.lab.sim.calibration.search import Vector, most_calls, search
from patcher.lab.sim.cost import CostModel, Machine
from patcher.lab.sim.job import Job, Run
from patcher.lab.sim.simulator import Simulator

with needs_analysis_extra("fitting a cost model"):
    import numpy as np

# A few requests make a rough surface that needs more rounds, and make those rounds cheap.
_ROUNDS, _ROUNDS_FOR_FEW, _FEW_REQUESTS = 3, 8, 200
_WEIGHTS = {"mean": 1.0, "p95": 0.5}  # A tail is a request or two.
_PULL, _PULL_TO_A_GUESS = 0.2, 0.01


class Replayer:
    """Plays recordings through stock vLLM on a machine with any coefficients."""

    def __init__(self, simulator: Simulator, recordings: Sequence[Recording], **options: object):
        self.recordings = recordings
        self.figures = [figure for recording in recordings for figure in recording.figures]
        self._simulator, self._options = simulator, options

    def runs(self, machine: Machine) -> list[Run]:
        runs = self._simulator.run_all(self._job(each, machine) for each in self.recordings)
        for recording, run in zip(self.recordings, runs, strict=True):
            if error := next((result.error for result in run.results if result.error), None):
                raise UserError(
                    f"a request of {recording.trace.name} fails on the modelled machine: {error}; "
                    "give the recorded server's --max-model-len and --kv-tokens"
                )
        return runs

    def ratios(self, machine: Machine) -> list[float]:
        """Modelled over measured, for each of `figures`."""
        return [
            modelled_seconds(figure, run.results) / figure.seconds
            for recording, run in zip(self.recordings, self.runs(machine), strict=True)
            for figure in recording.figures
        ]

    def _job(self, recording: Recording, machine: Machine) -> Job:
        arguments = {**self._options, "max_num_batched_tokens": recording.budget}
        if recording.sequences:
            arguments["max_num_seqs"] = recording.sequences
        if not recording.at_client:
            engine = replace(machine.cost, front_end_per_token_us=0, request_latency_ms=0)
            machine = replace(machine, cost=engine)
        return Job(recording.trace, machine, arguments)


def modelled_seconds(figure: Figure, results: Sequence[RequestResult]) -> float:
    chosen = (results[number] for number in figure.requests)
    each = (r.ttft_ms if figure.metric == "ttft" else r.tpot_ms for r in chosen)
    times = [time / 1e3 for time in each if time is not None]
    return fmean(times) if figure.statistic == "mean" else float(np.percentile(times, 95))


def median_errors(figures: Sequence[Figure], ratios: Sequence[float]) -> dict[str, float]:
    errors = defaultdict(list)
    for figure, ratio in zip(figures, ratios, strict=True):
        errors[f"{figure.statistic}_{figure.metric}"].append(abs(ratio - 1))
    return {name: median(values) for name, values in errors.items()}


def fit_recordings(
    replayer: Replayer,
    start: Machine,
    rounds: int | None = None,
    progress: Callable[[float], object] = lambda share: None,
    add_optional: bool = True,
) -> tuple[CostModel, dict[str, float]]:
    """The coefficients and their median errors. `progress` gets the share done since last time."""
    if rounds is None:
        requests = sum(len(recording.trace.requests) for recording in replayer.recordings)
        rounds = _ROUNDS_FOR_FEW if requests <= _FEW_REQUESTS else _ROUNDS
    guesses = {"mixed_step_per_context_token_ns": 10 * start.cost.per_cached_token_ns}
    if any(recording.at_client for recording in replayer.recordings):
        guesses["front_end_per_token_us"] = 4.0
    # The search multiplies, so it cannot move a zero. Queues hide a fixed latency.
    known = {k: v for k, v in start.cost.coefficients.items() if v and k != "request_latency_ms"}
    if curve := start.cost.curve:  # Its shape was measured, so only its scale is fitted.
        known["curve"] = 1.0
    initial = guesses | known if add_optional else known
    weights = np.array([_WEIGHTS[figure.statistic] for figure in replayer.figures])

    def cost_at(point: Vector) -> CostModel:
        factors = zip(initial.items(), np.exp(point).tolist(), strict=True)
        found = {name: value * by for (name, value), by in factors}
        scaled = curve and curve.scaled(found.pop("curve"))
        return replace(start.cost, **found, curve=scaled)

    @cache
    def ratios(cost: CostModel) -> list[float]:
        found = replayer.ratios(replace(start, cost=cost))
        progress(1 / most_calls(len(initial), rounds))
        return found

    def residuals(point: Vector) -> Vector:
        # A busy front end can deliver a whole answer at once, which makes its TPOT zero.
        weighted: Vector = weights * np.log(np.maximum(ratios(cost_at(point)), 1e-3))
        return weighted

    pull = np.array([_PULL if name in known else _PULL_TO_A_GUESS for name in initial])
    cost = cost_at(search(residuals, pull, rounds))
    return cost, median_errors(replayer.figures, ratios(cost))
