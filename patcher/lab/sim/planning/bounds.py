"""What no scheduler can beat on a machine: every prefix is cached, and no request waits."""

from math import ceil
from statistics import fmean

from patcher.lab.results import RequestResult, Targets
from patcher.lab.results.targets import targets_of
from patcher.lab.sim.cost import CostModel, Machine
from patcher.lab.sim.job import Run
from patcher.lab.workload import Request, Trace
from patcher.lab.workload.reuse import find_reuse


class Bounds:
    def __init__(self, trace: Trace) -> None:
        reusable = zip(trace.requests, find_reuse(trace).reusable_tokens, strict=True)
        # A prompt's last token is always computed.
        self._requests = [(r, max(0, min(cached, r.prompt_tokens - 1))) for r, cached in reusable]
        # 0 where the trace sets no rate to keep up with.
        self.span_s = 0.0 if trace.is_closed_loop else trace.requests[-1].arrival_s
        total = sum(request.prompt_tokens for request in trace.requests)
        cached = sum(tokens for _, tokens in self._requests)
        self.mean_uncached_tokens = (total - cached) / len(trace.requests)
        self._reusable = {request.id: tokens for request, tokens in self._requests}

    def needless_share(self, run: Run) -> float:
        """Of the tokens that the run computed, those that an endless cache would have held."""
        started = (r for r in run.results if r.cached_tokens is not None)
        missed = sum(self._reusable[r.id] - (r.cached_tokens or 0) for r in started)
        return (missed + run.recomputed_tokens) / max(1, run.computed_tokens)

    def idle_share(self, machine: Machine, targets: Targets) -> float:
        """Of the requests, those that meet the targets with the server to themselves."""

        def is_met(request: Request, cached: int) -> bool:
            result = _when_idle(machine, request, cached)
            own = targets_of(result, targets)
            return _fits(request, machine) and (own is None or own.is_met(result))

        return fmean(is_met(request, cached) for request, cached in self._requests)

    def fewest_replicas(self, machine: Machine, ranks: int = 1) -> int:
        """Fewer would fall behind, even if batches were so large that weights were free to read."""
        token_us = _least_token_us(machine.cost)
        busy_s = sum(
            _least_work_s(machine, token_us, request, cached)
            for request, cached in self._requests
            if _fits(request, machine)
        )
        return max(1, ceil(busy_s / ranks / self.span_s)) if self.span_s else 1


def _fits(request: Request, machine: Machine) -> bool:
    return request.prompt_tokens + request.output_tokens <= machine.shape.max_model_len


def _fewest_steps(machine: Machine, tokens: int) -> int:
    """As if every draft were accepted."""
    return ceil(tokens / (1 + machine.shape.draft_tokens))


def _when_idle(machine: Machine, request: Request, cached: int) -> RequestResult:
    prompt, cost = request.prompt_tokens, machine.cost
    result = RequestResult(request.id, 0, prompt, alone_s=cost.alone_seconds(prompt))
    result.service_tier = request.service_tier
    result.target_ttft_ms, result.target_itl_ms = request.target_ttft_ms, request.target_itl_ms
    saved_s = cost.step_seconds([prompt], [0]) - cost.step_seconds([prompt - cached], [cached])
    result.add_tokens(first_s := cost.alone_seconds(prompt) - saved_s)
    if (later := request.output_tokens - 1) > 0:
        result.pauses = _fewest_steps(machine, later)
        result.add_tokens(first_s + result.pauses * cost.step_seconds([1], [prompt]), later)
    return result


def _least_token_us(cost: CostModel) -> float:
    """Between a curve's points, and beyond them, a token costs no less than at one of them."""
    points = zip(cost.curve.tokens, cost.curve.ms, strict=True) if cost.curve else ()
    measured_us = min((1e3 * ms / tokens for tokens, ms in points), default=0.0)
    return cost.per_token_us + cost.serial_per_token_us + measured_us


def _least_work_s(machine: Machine, token_us: float, request: Request, cached: int) -> float:
    cost = machine.cost
    new, decodes = request.prompt_tokens - cached, max(0, request.output_tokens - 1)
    layers_us = token_us * (new + decodes)
    attention_ns = cost.per_attention_pair_ns * new * (cached + new / 2)
    steps = _fewest_steps(machine, decodes)
    attention_ns += cost.per_cached_token_ns * steps * (request.prompt_tokens + decodes / 2)
    return (layers_us + cost.per_request_us * steps) / 1e6 + attention_ns / 1e9
