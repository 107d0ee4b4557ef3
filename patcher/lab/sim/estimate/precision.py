"""How each part of a model is stored and multiplied."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import translate
from typing import Any

from patcher.lab.sim.estimate.config import ModelConfig
from patcher.lab.sim.estimate.stack import Kind, count_layers
from patcher.lab.sim.estimate.weights import Part
from patcher.lab.workload.readers.fields import show

QUANTIZATIONS = {"fp8": "FP8", "fp4": "NVFP4", "int4": "INT4_AWQ"}

_SCALE_BITS = 0.25  # Narrow formats keep a scale for each group of weights.
_NVFP4_GROUP = 16
_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
# A part is judged by its last projection, under each of the names that checkpoints give it.
_BLOCKS = ("mlp", "ffn", "mixer", "feed_forward", "block_sparse_moe")
_MODULES = {
    Part.ATTENTION: ["self_attn.o_proj", "attn.o_proj", "mixer.o_proj"],
    Part.RECURRENT: ["linear_attn.out_proj", "mixer.out_proj"],
    Part.MLP: [f"{block}.down_proj" for block in _BLOCKS],
    Part.SHARED_EXPERTS: [f"{b}.shared_expert{s}.down_proj" for b in _BLOCKS for s in ("", "s")],
    Part.ROUTED_EXPERTS: [f"{b}.experts.0.{end}" for b in _BLOCKS for end in ("down_proj", "w2")],
}
_BESIDE_AN_MLP = {Part.SHARED_EXPERTS: ["mlp.down_proj"], Part.ROUTED_EXPERTS: ["experts.0.w2"]}
_KINDS = {
    Part.ATTENTION: (Kind.ATTENTION, Kind.SLIDING),
    Part.RECURRENT: (Kind.RECURRENT,),
    Part.MLP: (Kind.MLP,),
    Part.SHARED_EXPERTS: (Kind.EXPERTS,),
    Part.ROUTED_EXPERTS: (Kind.EXPERTS,),
}


@dataclass(frozen=True)
class Precision:
    weight_bytes: float = 2
    narrow_arithmetic: bool = False  # Activations are quantised too.


def precision(config: ModelConfig, part: Part = Part.MLP) -> Precision:
    """That of most of the part's layers. vLLM narrows float32 checkpoints to 16 bits."""
    if part is Part.ROUTED_EXPERTS and config.get("expert_dtype") == "fp4":
        return _named("mxfp4", {})
    section = config.get("quantization_config")
    if not section:
        return Precision()
    try:
        section = section.get("quantization", section)
        groups = list(_groups(section))
        if _covers(config, part, (each for key in _EXCLUSIONS for each in section.get(key) or [])):
            return Precision()
        chosen = (each for each, names in groups if not names or _covers(config, part, names))
        return next(chosen, Precision())
    except (LookupError, TypeError, AttributeError, ValueError, re.error):
        method = section.get("quant_method") if isinstance(section, dict) else section
        config.refuse(f"its quantization_config ({show(method)}) gives no known weight width")


def has_fp8_cache(config: ModelConfig) -> bool:
    """vLLM follows a checkpoint that was calibrated for one."""
    section = config.get("quantization_config") or {}
    section = section.get("quantization", section)
    scheme = section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo")
    return scheme.get("num_bits") == 8 if isinstance(scheme, dict) else str(scheme).lower() == "fp8"


def quantised(config: ModelConfig, name: str) -> ModelConfig:
    """As published checkpoints do, 4 bits narrow only the routed experts of a model with any."""
    section: dict[str, Any] = {"quant_algo": QUANTIZATIONS[name]}
    if name != "fp8" and count_layers(config)[Kind.EXPERTS]:
        section = {"quantized_layers": {"experts": section}}
    return config.changed(quantization_config=section, expert_dtype=None)


def _groups(section: dict[str, Any]) -> Iterator[tuple[Precision, list[str]]]:
    """Each width, with the modules that have it. Naming none means all."""
    if modules := section.get("quantized_layers"):
        for algorithm in dict.fromkeys(each["quant_algo"] for each in modules.values()):
            names = [name for name, each in modules.items() if each["quant_algo"] == algorithm]
            yield _named(algorithm, {}), names
    elif groups := section.get("config_groups"):
        found = []
        for group in groups.values():
            weights, names = group["weights"], group.get("targets") or []
            scale = 8 if weights.get("type") == "float" else 16
            narrow = bool(group.get("input_activations"))
            width = _sized(weights["num_bits"], narrow, scale, weights.get("group_size"))
            found.append((width, [] if "Linear" in names else names))
        yield from sorted(found, key=lambda each: not each[1])  # A name outranks "all".
    else:
        yield _named(section.get("quant_algo") or section["quant_method"], section), []


def _named(method: str, section: dict[str, Any]) -> Precision:
    method = method.lower()
    if "fp4" in method:
        return _sized(4, method == "nvfp4", 8, _NVFP4_GROUP * (1 if "nvfp4" in method else 2))
    if "fp8" in method:
        return _sized(8, True)
    if method == "bitsandbytes":
        return _sized(4 if section.get("load_in_4bit") else 8, False)
    bits = 4 if method == "int4_awq" else section.get("bits", section.get("w_bit"))
    return _sized(bits, False)


def _sized(bits: Any, narrow: bool, scale_bits: int = 0, group: int | None = None) -> Precision:
    if type(bits) is not int or not 1 <= bits <= 16:
        raise ValueError(bits)
    scales = scale_bits / group if group and group > 0 else _SCALE_BITS
    return Precision((bits + scales * (bits < 8)) / 8, narrow)


def _covers(config: ModelConfig, part: Part, names: Iterable[str]) -> bool:
    """Whether the names, globs and `re:` expressions take in most of the part's layers."""
    plain, expressions = set(), []
    for name in names:
        if name.startswith("re:"):
            expressions.append(name.removeprefix("re:"))
        elif not re.search("vis(ion|ual)|audio|mtp", name):
            name = re.sub(r"^.*?layers\.", "model.layers.", name)
            if "*" in name:
                expressions += [translate(name), translate(f"{name}.*")]
            else:
                plain.add(name)
    if not (plain or expressions):
        return False
    either = re.compile("|".join(f"(?:{each})" for each in expressions) or "(?!)")

    def is_named(module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[i:j]) for j in range(len(words) + 1) for i in range(j))
        return not plain.isdisjoint(runs) or bool(either.match(module))

    kinds = count_layers(config)
    modules = (_MODULES | _BESIDE_AN_MLP if config.get("enable_moe_block") else _MODULES)[part]
    named = sum(
        any(is_named(f"model.layers.{layer}.{module}") for module in modules)
        for layer in range(kinds.total())
    )
    return 2 * named > sum(kinds[kind] for kind in _KINDS[part])
