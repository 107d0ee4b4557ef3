"""Finds a machine by name or path, and checks that vLLM could run on it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from patcher.errors import UserError
from patcher.lab.engine.shape import LONGEST_MODEL, MOST_DRAFT_TOKENS, ModelShape
from patcher.lab.sim.cost import BUILT_IN, Machine
from patcher.lab.sim.cost_file import load_cost_file

_MAX_KV_BLOCKS = 20_000_000  # vLLM makes a Python object for each.
_WITH_DRAFTS = ", with drafts of "


def find_machine(name_or_path: str) -> Machine:
    if name_or_path in BUILT_IN:
        return BUILT_IN[name_or_path]
    if not os.path.exists(name_or_path):  # noqa: PTH110 (Path.exists raises on a long name)
        raise UserError(
            f"{name_or_path}: no such file, and no such built-in cost model ({', '.join(BUILT_IN)})"
        )
    return load_cost_file(Path(name_or_path)).machine


def reshaped(machine: Machine, **changes: Any) -> Machine:
    """Changes fields of the shape, apart from those given as None, and checks the result."""
    given = {name: value for name, value in changes.items() if value is not None}
    shape = replace(machine.shape, **given)
    if shape.hybrid != machine.shape.hybrid and "block_size" not in given:
        if shape.hybrid:
            raise UserError(
                "--hybrid needs --block-size, which vLLM logs as 'Setting attention block size to'"
            )
        shape = replace(shape, block_size=ModelShape.block_size)
    _check(shape)
    name = machine.name.partition(_WITH_DRAFTS)[0]
    if shape.draft_tokens:
        name += f"{_WITH_DRAFTS}{shape.draft_tokens} tokens, {shape.draft_acceptance:.0%} accepted"
    return replace(machine, name=name, shape=shape)


def _check(shape: ModelShape) -> None:
    blocks = shape.kv_tokens // shape.block_size
    if not blocks:
        raise UserError(
            f"a KV cache of {shape.kv_tokens:,} tokens holds no block of {shape.block_size:,}; "
            "correct --kv-tokens or --block-size"
        )
    room = blocks * shape.block_size
    if room < shape.max_model_len:
        raise UserError(
            f"the KV cache holds {room:,} tokens, under the model length of "
            f"{shape.max_model_len:,}, so vLLM would not start; pass --max-model-len {room} "
            "or less, or a larger --kv-tokens"
        )
    if shape.max_model_len > LONGEST_MODEL:
        raise UserError(f"the model length is over {LONGEST_MODEL:,}; lower --max-model-len")
    if shape.draft_tokens > MOST_DRAFT_TOKENS:
        raise UserError(f"a draft is over {MOST_DRAFT_TOKENS} tokens; lower --draft-tokens")
    if blocks > _MAX_KV_BLOCKS:
        raise UserError(
            f"{blocks:,} KV blocks are over the limit of {_MAX_KV_BLOCKS:,}; lower --kv-tokens"
        )
