"""Reads a cost-model file or a measured curve strictly."""

from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any

import yaml

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.engine.shape import MOST_DRAFT_TOKENS, DraftMethod, ModelShape
from patcher.lab.report.text import printable
from patcher.lab.sim.cost import REFERENCE, CostModel, DefaultGraphs, Machine
from patcher.lab.sim.curve import Curve
from patcher.lab.workload.readers.fields import show
from patcher.yaml_file import read_nodes

with needs_analysis_extra("reading a cost model"):
    from msgspec import Meta, Struct, ValidationError, convert, defstruct, field, structs

# Format 2 added the curve, and 3 the launch time, the graphs and the drafts.
FORMAT = 3
_READABLE = [str(number) for number in range(1, FORMAT + 1)]
TABLE = "step_ms_by_tokens"
# The table sums kernel times, and so leaves out what the engine adds to each step.
_STEP_OVERHEAD_MS = 1.5
_TEXT_KEYS = ("format", "name", "source")
_DEEPEST = 3

Number = Annotated[float, Meta(ge=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
Table = Annotated[dict[Count, Positive], Meta(min_length=2)]


class Section(Struct, forbid_unknown_fields=True):
    pass


Cost = defstruct(
    "Cost",
    [
        *((each.name, Number) for each in fields(CostModel) if each.default is MISSING),
        *((each.name, Number, 0.0) for each in fields(CostModel) if each.default == 0),
        (TABLE, Table | None, None),
    ],
    bases=(Section,),
)


class Shape(Section):
    max_model_len: Count
    kv_tokens: Count
    block_size: Count
    hybrid: bool = False
    window: Count | None = None
    draft_method: DraftMethod = "eagle"
    draft_tokens: Annotated[int, Meta(ge=0, le=MOST_DRAFT_TOKENS)] = 0
    draft_acceptance: Share = 0.0
    draft_share: Share = 1.0


class Defaults(Section):
    max_num_batched_tokens: Count
    max_num_seqs: Count
    cuda_graphs: DefaultGraphs = Machine.default_graphs


class HostTier(Section):
    kv_bytes_per_token: Count = REFERENCE.kv_bytes_per_token
    host_link_gb_per_s: Positive = REFERENCE.host_link_gb_per_s


class CostDocument(Section):
    format: str
    cost: Cost  # type: ignore[valid-type]
    shape: Shape
    vllm_defaults: Defaults
    name: str | None = None
    host_tier: HostTier = field(default_factory=HostTier)
    source: dict[str, str] = field(default_factory=dict)
    fit_error: dict[str, Number] = field(default_factory=dict)

    def machine(self, name: str) -> Machine:
        coefficients = structs.asdict(self.cost)
        table = coefficients.pop(TABLE)
        cost = CostModel(**coefficients, curve=table and Curve.through(table))
        if not cost.step_seconds([1], [0]):
            raise ValueError("with these coefficients a step takes no time")
        return Machine(
            name if self.name is None else self.name,
            cost,
            ModelShape(**structs.asdict(self.shape)),
            self.vllm_defaults.max_num_batched_tokens,
            self.vllm_defaults.max_num_seqs,
            **structs.asdict(self.host_tier),
            default_graphs=self.vllm_defaults.cuda_graphs,
        )


class CurveDocument(Section):
    step_ms_by_tokens: Table
    ns_per_query_key_pair: Number
    ns_per_cached_token_read: Number
    kv_tokens: Count
    launch_ms: Number = 0.0

    def machine(self, name: str) -> Machine:
        """The sizes that the file does not give are as on the reference machine."""
        attention = self.ns_per_query_key_pair, self.ns_per_cached_token_read
        curve, block = Curve.through(self.step_ms_by_tokens), ModelShape.block_size
        longest = min(ModelShape.max_model_len, max(block, self.kv_tokens // block * block))
        cost = CostModel(
            _STEP_OVERHEAD_MS, 0.0, 0.0, *attention, launch_ms=self.launch_ms, curve=curve
        )
        return Machine(name, cost, ModelShape(longest, self.kv_tokens))


def read_machine(path: Path) -> tuple[Machine, dict[str, str], dict[str, float]]:
    """With its source, and its fit's errors."""
    try:
        values = _values(read_nodes(path, str(path)))
        if not isinstance(values, dict):
            raise ValueError("the file must hold `key: value` lines")
        if "format" not in values and values.keys() & CurveDocument.__struct_fields__:
            curve = convert(values, CurveDocument, strict=False)
            return curve.machine(path.stem), {"method": "measured curve"}, {}
        if values.get("format", str(FORMAT)) not in _READABLE:
            raise ValueError(
                f"it has format {show(values['format'])}, and this version of vllm-prefill reads "
                f"only formats 1 to {FORMAT}; upgrade it, or correct the file"
            )
        document = convert(values, CostDocument, strict=False)
        return document.machine(path.stem), document.source, document.fit_error
    except (ValueError, ValidationError) as error:
        raise UserError(f"{path}: {printable(str(error))}") from None


def _values(node: yaml.Node | None, is_text: bool = False, depth: int = 0) -> Any:
    """YAML's own rules would read 1e-3 as text and the name `no` as false, and hide repeats."""
    if isinstance(node, yaml.ScalarNode):
        with suppress(ValueError):
            return node.value if is_text else float(node.value)
        return node.value
    if not isinstance(node, yaml.MappingNode) or depth == _DEEPEST:
        return ()  # No field takes a list.
    values: dict[object, Any] = {}
    for key, value in node.value:
        if (name := _values(key, is_text, _DEEPEST)) in values:
            raise ValueError(f"line {key.start_mark.line + 1} sets {show(key.value)} a second time")
        values[name] = _values(value, is_text or name in _TEXT_KEYS, depth + 1)
    return values
