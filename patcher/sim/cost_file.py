"""The cost-model file: a machine as YAML, with where it came from."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from patcher.engine.shape import ModelShape
from patcher.errors import UserError
from patcher.files import write_lines
from patcher.sim.cost import REFERENCE, CostModel, Machine
from patcher.sim.curve import Curve
from patcher.sim.curve_file import TABLE, is_curve_file, machine_of_curve_file, read_curve
from patcher.sim.yaml_sections import Section, read_document
from patcher.workload.readers.fields import show

# A file without a curve keeps the first format, so that earlier releases still read it.
FORMAT, FORMAT_WITH_CURVE = 1, 2
_KEYS = ("format", "name", "cost", "shape", "vllm_defaults", "host_tier", "source", "fit_error")
_SHAPE = ("max_model_len", "kv_tokens", "block_size", "hybrid", "window")
_DEFAULTS = ("max_num_batched_tokens", "max_num_seqs")
_HOST_TIER = ("kv_bytes_per_token", "host_link_gb_per_s")


@dataclass(frozen=True)
class CostFile:
    machine: Machine
    source: Mapping[str, str] = field(default_factory=dict)
    # Median relative errors, on the measurements that were fitted.
    fit_error: Mapping[str, float] = field(default_factory=dict)

    def as_document(self) -> dict[str, Any]:
        machine = self.machine
        defaults = (machine.default_budget, machine.default_sequences)
        cost: dict[str, Any] = machine.cost.coefficients
        if curve := machine.cost.curve:
            cost[TABLE] = dict(zip(curve.tokens, curve.ms, strict=True))
        return {
            "format": FORMAT_WITH_CURVE if curve else FORMAT,
            "name": machine.name,
            "cost": cost,
            "shape": {k: v for k in _SHAPE if (v := getattr(machine.shape, k)) is not None},
            "vllm_defaults": dict(zip(_DEFAULTS, defaults, strict=True)),
            "host_tier": {key: getattr(machine, key) for key in _HOST_TIER},
            "source": dict(self.source),
            "fit_error": dict(self.fit_error),
        }

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.as_document(), sort_keys=False, width=100).rstrip("\n")

    def rounded(self) -> "CostFile":
        """To four digits, which is more than any fit knows."""
        exact = self.machine.cost
        cost = CostModel(
            **{name: _four_digits(value) for name, value in exact.coefficients.items()},
            curve=exact.curve
            and Curve(exact.curve.tokens, tuple(map(_four_digits, exact.curve.ms))),
        )
        errors = {name: round(error, 4) for name, error in self.fit_error.items()}
        return CostFile(replace(self.machine, cost=cost), self.source, errors)


def _four_digits(value: float) -> float:
    return float(f"{value:.4g}")


def save_cost_file(file: CostFile, path: Path, *, overwrite: bool = False) -> None:
    write_lines(path, [file.as_yaml()], overwrite=overwrite)


def load_cost_file(path: Path) -> CostFile:
    root = read_document(path)
    if is_curve_file(root):
        return CostFile(machine_of_curve_file(root, path.stem), {"method": "measured curve"})
    if (version := root.text("format")) not in (str(FORMAT), str(FORMAT_WITH_CURVE)):
        raise UserError(
            f"{path} has format {show(version)}, and this version of vllm-prefill reads only "
            f"formats {FORMAT} and {FORMAT_WITH_CURVE}; upgrade it, or correct the file"
        )
    root.allow(_KEYS)
    defaults = root.section("vllm_defaults").allow(_DEFAULTS)
    budget, sequences = (defaults.count(key) for key in _DEFAULTS)
    machine = Machine(
        root.text("name") if "name" in root.nodes else path.stem,
        _cost(root.section("cost"), version),
        _shape(root.section("shape")),
        budget,
        sequences,
        **_host_tier(root.section("host_tier", required=False)),
    )
    source, errors = (root.section(key, required=False) for key in ("source", "fit_error"))
    return CostFile(
        machine,
        {key: source.text(key) for key in source.nodes},
        {key: errors.number(key) for key in errors.nodes},
    )


def _cost(section: Section, version: str) -> CostModel:
    section.allow([*REFERENCE.cost.coefficients, TABLE])
    curve = read_curve(section) if TABLE in section.nodes else None
    if curve and version == str(FORMAT):
        section.fail(f"{TABLE} needs `format: {FORMAT_WITH_CURVE}`")
    required = [each.name for each in fields(CostModel) if each.default is MISSING]
    numbers = {key: section.number(key) for key in (*section.nodes, *required) if key != TABLE}
    cost = CostModel(**numbers, curve=curve)
    if not cost.step_seconds([1], [0]):
        section.fail("with these coefficients a step takes no time")
    return cost


def _host_tier(section: Section) -> dict[str, Any]:
    size, link = _HOST_TIER
    if link in section.allow(_HOST_TIER).nodes and not section.number(link):
        section.fail(f"{link} must be above 0")
    return {key: (section.count if key == size else section.number)(key) for key in section.nodes}


def _shape(section: Section) -> ModelShape:
    section.allow(_SHAPE)
    return ModelShape(
        max_model_len=section.count("max_model_len"),
        kv_tokens=section.count("kv_tokens"),
        block_size=section.count("block_size"),
        hybrid=section.flag("hybrid"),
        window=section.count("window") if "window" in section.nodes else None,
    )
