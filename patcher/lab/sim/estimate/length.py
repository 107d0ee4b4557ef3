"""How long a context vLLM accepts for a model, and what makes it accept a longer one."""

import json
from math import ceil

from patcher.errors import UserError
from patcher.lab.sim.estimate.config import ModelConfig

OVERRIDDEN = ("hf_overrides.*max_position_embeddings", "hf_overrides.*rope_parameters.*")
_CARRIED_OVER = ("rope_theta", "partial_rotary_factor")


def own_length(config: ModelConfig) -> int:
    return config.count("max_position_embeddings", "n_positions", "seq_length")


def overrides_for(config: ModelConfig, length: int) -> dict[str, str]:
    """vLLM's --hf-overrides for this length, by their dotted keys. Plain RoPE gets YaRN."""
    if length <= (own := own_length(config)):
        return {}
    rope = config.get("rope_parameters", "rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    values: dict[str, object] = {"max_position_embeddings": length}
    if kind == "default" and (config.get("rope_theta") or rope.get("rope_theta")):
        # vLLM replaces the section whole.
        rope = {key: config.get(key) for key in _CARRIED_OVER if config.get(key)} | rope
        rope |= {"rope_type": "yarn", "factor": ceil(100 * length / own) / 100}
        rope |= {"original_max_position_embeddings": own}
        values |= {f"rope_parameters.{key}": value for key, value in rope.items() if key != "type"}
    elif kind != "yarn" or length > _reach(ModelConfig(config.name, rope), own):
        raise UserError(
            f"vLLM would not start {config.name} with --max-model-len {length}: its own length is "
            f"{own:,}, and its positions are not plain RoPE, which YaRN could stretch"
        )
    return {
        f"hf_overrides.{config.section}{key}": json.dumps(value, separators=(",", ":")).strip('"')
        for key, value in values.items()
    }


def _reach(yarn: ModelConfig, own: int) -> float:
    factor = yarn.get("factor")
    original = yarn.count("original_max_position_embeddings", default=own)
    return original * factor if isinstance(factor, int | float) else own
