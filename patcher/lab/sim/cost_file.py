"""The cost-model file: a machine as YAML, with where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from patcher.files import write_lines
from patcher.lab.sim.cost import CostModel, Machine
from patcher.lab.sim.cost_schema import FORMAT, TABLE, Defaults, HostTier, Shape, read_machine
from patcher.lab.sim.curve import Curve


@dataclass(frozen=True)
class CostFile:
    machine: Machine
    source: Mapping[str, str] = field(default_factory=dict)
    # Median relative errors, on the measurements that were fitted.
    fit_error: Mapping[str, float] = field(default_factory=dict)

    def as_document(self) -> dict[str, Any]:
        machine = self.machine
        defaults = (machine.default_budget, machine.default_sequences, str(machine.default_graphs))
        shape = {key: getattr(machine.shape, key) for key in Shape.__struct_fields__}
        if not machine.shape.draft_tokens:
            shape = {key: value for key, value in shape.items() if not key.startswith("draft_")}
        cost: dict[str, Any] = machine.cost.coefficients
        if curve := machine.cost.curve:
            cost[TABLE] = dict(zip(curve.tokens, curve.ms, strict=True))
        return {
            "format": FORMAT,
            "name": machine.name,
            "cost": cost,
            "shape": {key: value for key, value in shape.items() if value is not None},
            "vllm_defaults": dict(zip(Defaults.__struct_fields__, defaults, strict=True)),
            "host_tier": {key: getattr(machine, key) for key in HostTier.__struct_fields__},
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
    return CostFile(*read_machine(path))
