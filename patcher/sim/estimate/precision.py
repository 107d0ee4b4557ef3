"""How a model's weights are stored and multiplied."""

from dataclasses import dataclass
from typing import Any

from patcher.sim.estimate.config import ModelConfig
from patcher.workload.readers.fields import show

_SCALE_BITS = 0.25  # Narrow formats keep a scale for each group of weights.


@dataclass(frozen=True)
class Precision:
    weight_bytes: float = 2
    narrow_arithmetic: bool = False  # Activations are quantised too.


def precision(config: ModelConfig) -> Precision:
    """Unquantised is 16 bits: vLLM narrows float32 checkpoints unless told not to."""
    section = config.get("quantization_config")
    if not section:
        return Precision()
    try:
        bits, narrow_arithmetic = _bits(section)
    except (LookupError, TypeError, AttributeError, StopIteration):
        bits = None
    if type(bits) is not int or not 1 <= bits <= 16:
        method = section.get("quant_method") if isinstance(section, dict) else section
        config.refuse(f"its quantization_config ({show(method)}) gives no known weight width")
    return Precision((bits + _SCALE_BITS * (bits < 8)) / 8, narrow_arithmetic)


def _bits(section: dict[str, Any]) -> tuple[Any, bool]:
    if groups := section.get("config_groups"):  # compressed-tensors
        group = next(iter(groups.values()))
        return group["weights"]["num_bits"], bool(group.get("input_activations"))
    method = str(section.get("quant_algo") or section["quant_method"]).lower()
    if "fp8" in method:
        return 8, True
    if "fp4" in method:
        return 4, method == "nvfp4"
    if method == "bitsandbytes":
        return (4 if section.get("load_in_4bit") else 8), False
    return section.get("bits", section.get("w_bit")), False
