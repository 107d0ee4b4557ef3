"""Calibrates against a live server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from patcher.errors import UserError
from patcher.lab.client.facts import ServerFacts, read_facts
from patcher.lab.client.probes import Prober
from patcher.lab.client.server import Server
from patcher.lab.client.survey import survey
from patcher.lab.sim.calibration.fit_probes import fit_probes
from patcher.lab.sim.calibration.reach import describe_measurements
from patcher.lab.sim.cost import REFERENCE, Machine
from patcher.lab.sim.cost_file import CostFile
from patcher.lab.sim.machines import reshaped

# vLLM's defaults on all but the largest GPUs.
_USUAL_BUDGET, _USUAL_SEQUENCES = 2048, 256


@dataclass(frozen=True)
class ProbeOptions:
    model: str | None
    token_range: range
    seconds: float
    budget: int | None
    shape: Mapping[str, Any]  # Replaces what the server reports.
    allow_busy: bool = False


async def calibrate_live(
    server: Server, options: ProbeOptions, on_probe: Callable[[], object] = lambda: None
) -> tuple[CostFile, list[str]]:
    """The cost model, and what had to be assumed."""
    async with server:
        facts = await read_facts(server, options.model)
        if facts.requests_in_flight and not options.allow_busy:
            raise UserError(
                f"the server has {facts.requests_in_flight:g} requests in flight; the probes would "
                "stall them, and measure their load. Use an idle server, or pass --allow-busy"
            )
        shape = _machine(facts, options.shape).shape
        # The flags may describe a larger machine than the one that is probed.
        length = min(shape.max_model_len, facts.shape.get("max_model_len", shape.max_model_len))
        room = min(shape.kv_tokens, facts.shape.get("kv_tokens", shape.kv_tokens))
        prober = Prober(server, facts.model, options.token_range)
        samples = await survey(prober, length, room, options.seconds, on_probe)
    fit = fit_probes(samples, shape, options.budget)
    longest = max(sample.prompt for sample in samples)
    notes = []
    if longest < shape.max_model_len / 2:
        notes.append(f"the longest probe had {longest:,} tokens; longer prompts are extrapolated")
    if not any(sample.batch > 1 for sample in samples):
        notes.append("no batch of decodes was measured, so batches are extrapolated")
    if fit.budget is None:
        notes.append(
            "the probes did not show the token budget; give it as --max-num-batched-tokens"
        )
    how = "given" if options.budget else "inferred"
    source = {
        "method": "probes",
        "model": facts.model,
        "measurements": describe_measurements(len(samples), longest),
        "token_budget": f"{fit.budget}, {how}" if fit.budget else "unknown",
    }
    # A budget that cut no probe is at least the longest of them.
    budget = fit.budget or max(_USUAL_BUDGET, longest)
    machine = Machine(f"{facts.model} (probed)", fit.cost, shape, budget, _USUAL_SEQUENCES)
    return CostFile(machine, source, fit.errors), notes


def _machine(facts: ServerFacts, given: Mapping[str, Any]) -> Machine:
    known = {**facts.shape, **given}
    needed = ("max_model_len", "kv_tokens", "block_size")
    if missing := [f"--{name.replace('_', '-')}" for name in needed if name not in known]:
        cause = f" ({facts.metrics_problem})" if facts.metrics_problem else ""
        raise UserError(
            f"the server does not report all its sizes{cause}; give {', '.join(missing)}"
        )
    return reshaped(REFERENCE, **known)
