"""How far a fitted cost model can be trusted: up to the prompts that it was fitted on."""

import re
from pathlib import Path

from patcher.lab.sim.cost import BUILT_IN
from patcher.lab.sim.cost_file import CostFile, load_cost_file
from patcher.lab.workload import Trace

_NOTABLY_LONGER = 1.5


def describe_measurements(count: int, longest_prompt: int) -> str:
    """For a cost file's `source`, from where the length is read back."""
    return f"{count}, of prompts up to {longest_prompt} tokens"


def extrapolation_notes(cost_model: CostFile | str | None, trace: Trace) -> list[str]:
    """`cost_model` may be what --cost-model was given."""
    if cost_model is None or (isinstance(cost_model, str) and cost_model in BUILT_IN):
        return []
    file = load_cost_file(Path(cost_model)) if isinstance(cost_model, str) else cost_model
    found = re.search(r"prompts up to (\d{1,12}) tokens", file.source.get("measurements", ""))
    longest = max(request.prompt_tokens for request in trace.requests)
    if not found or longest <= _NOTABLY_LONGER * (fitted := int(found[1])):
        return []
    beyond = sum(request.prompt_tokens > fitted for request in trace.requests)
    return [
        f"The cost model was fitted on prompts of up to {fitted:,} tokens, but {beyond:,} of "
        f"these {len(trace.requests):,} are longer, up to {longest:,}. Their times are "
        "extrapolated, and may be far off."
    ]
