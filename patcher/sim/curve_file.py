"""Reads a measured curve: a file of its own, or the same table in a cost-model file."""

from patcher.engine.shape import ModelShape
from patcher.sim.cost import CostModel, Machine
from patcher.sim.curve import Curve
from patcher.sim.yaml_sections import Section
from patcher.workload.readers.fields import show

TABLE = "step_ms_by_tokens"
_PAIR, _READ, _KV = _OTHERS = ("ns_per_query_key_pair", "ns_per_cached_token_read", "kv_tokens")
# The table sums kernel times, and so leaves out what the engine adds to each step.
_STEP_OVERHEAD_MS = 1.5
_MOST_DIGITS = 9


def is_curve_file(root: Section) -> bool:
    return "format" not in root.nodes and any(key in root.nodes for key in (TABLE, _PAIR, _READ))


def machine_of_curve_file(root: Section, name: str) -> Machine:
    """What the file does not say is as on the reference machine."""
    root.allow((TABLE, *_OTHERS))
    attention = root.number(_PAIR), root.number(_READ)
    cost = CostModel(_STEP_OVERHEAD_MS, 0.0, 0.0, *attention, curve=read_curve(root))
    kv_tokens, block = root.count(_KV), ModelShape.block_size
    longest = min(ModelShape.max_model_len, max(block, kv_tokens - kv_tokens % block))
    return Machine(name, cost, ModelShape(longest, kv_tokens))


def read_curve(parent: Section) -> Curve:
    table = parent.section(TABLE)
    points: dict[int, float] = {}
    for key, node in table.nodes.items():
        if not (key.isdecimal() and len(key) <= _MOST_DIGITS and int(key)):
            table.fail(f"{TABLE} has the key {show(key)}; expected a number of tokens", node)
        if int(key) in points:
            table.fail(f"{TABLE} has {int(key)} tokens twice; remove one", node)
        if not (ms := table.number(key)):
            table.fail(f"a step of {int(key)} tokens takes no time; expected milliseconds", node)
        points[int(key)] = ms
    if len(points) < 2:
        table.fail(f"{TABLE} needs the times of two step sizes or more", parent.nodes[TABLE])
    sizes = sorted(points)
    return Curve(tuple(sizes), tuple(points[size] for size in sizes))
