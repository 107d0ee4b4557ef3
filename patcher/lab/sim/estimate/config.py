"""A Hugging Face config.json, whose keys go by several names."""

import json
import os
import re
from contextlib import suppress
from copy import copy
from pathlib import Path
from statistics import fmean
from typing import Any, NoReturn

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.workload.readers.fields import show

_MAX_BYTES = 16 * 2**20
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SIDECAR = "hf_quant_config.json"  # Where ModelOpt describes its quantisation.
# What a family's files leave out, as its code supplies it.
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "sliding_window": 4096}
_FAMILIES: dict[str, dict[str, Any]] = {
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | {
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131_072,
    },
    "llama4_text": {"sliding_window_pattern": 4, "n_shared_experts": 1},
}


class DoesNotFit(UserError):
    """The model cannot run on so many of this GPU."""


class ModelConfig:
    def __init__(self, name: str, values: dict[str, Any], where: str = "config.json") -> None:
        self.name, self._where = name, where
        # A multimodal model nests its language model, but keeps dtype and quantisation outside.
        section = next((key for key in _TEXT_SECTIONS if isinstance(values.get(key), dict)), "")
        nested, self.section = values[section] if section else values, section and f"{section}."
        self._values = values | {key: value for key, value in nested.items() if value is not None}
        self._values = _FAMILIES.get(str(self.get("model_type")), {}) | self._values
        if blocks := self.by_layer("block_configs"):
            self._values |= self._as_average_layers(blocks)

    def changed(self, **values: Any) -> "ModelConfig":
        other = copy(self)
        other._values = self._values | values
        return other

    def get(self, *keys: str) -> Any:
        """The first of these that is set."""
        return next((self._values[k] for k in keys if self._values.get(k) is not None), None)

    def count(self, *keys: str, default: int | None = None) -> int:
        """A size. Without a default it must be there; with one, 0 counts as unset."""
        key = next((key for key in keys if self._values.get(key)), None)
        if key is None:
            return self.refuse(f"it has no {keys[0]}") if default is None else default
        value = self._values[key]
        if type(value) is not int or not 0 < value < 2**32:
            self.refuse(f"{key} is {show(value)}, not a whole number above 0")
        return value

    def by_layer(self, *keys: str) -> list[Any]:
        """A list with an entry for each layer, or an empty one."""
        value = self.get(*keys) or []
        if not isinstance(value, list | str):
            self.refuse(f"{keys[0]} is {show(value)}, not a list")
        return list(value)

    def refuse(self, reason: str) -> NoReturn:
        raise UserError(
            f"cannot estimate from {self._where}: {reason}. "
            "`vllm-prefill calibrate --url` measures a running server instead"
        )

    def _as_average_layers(self, blocks: list[Any]) -> dict[str, Any]:
        """Some Nemotron models size each block apart, and drop the attention of many."""
        try:
            attention, mlps = (
                [block[part] for block in blocks if not block[part].get("no_op")]
                for part in ("attention", "ffn")
            )
            group = fmean(each["n_heads_in_group"] for each in attention)
            width = 2 / 3 * fmean(each["ffn_mult"] for each in mlps) * self.count("hidden_size")
            return {
                "layer_types": ["attention"] * len(attention) + ["mlp"] * len(mlps),
                "num_key_value_heads": round(self.count("num_attention_heads") / group),
                "intermediate_size": round(width),
            }
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
            self.refuse("its block_configs are not those of attention and MLP layers")


def find_config(path_or_name: str) -> ModelConfig:
    return read_config(_download(path_or_name) if is_hub_name(path_or_name) else Path(path_or_name))


def is_hub_name(text: str) -> bool:
    """`owner/model` is a Hugging Face name, unless `owner` is a folder here."""
    return bool(_HUB_NAME.fullmatch(text)) and not os.access(text.partition("/")[0], os.F_OK)


def read_config(path: Path) -> ModelConfig:
    """`path` is the file, or the model's folder."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a long name)
        path /= "config.json"
    config = ModelConfig(_model_name(path.absolute()), _read_object(path), str(path))
    sidecar = path.with_name(_SIDECAR)
    if config.get("quantization_config") or not sidecar.exists():
        return config
    return config.changed(quantization_config=_read_object(sidecar))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}; "
            "give a model's config.json, its folder or its Hugging Face name"
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a model's config.json: it holds {show(values)}")
    return values


def _download(name: str) -> Path:
    with needs_analysis_extra("a Hugging Face name"):
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    try:
        path = hf_hub_download(name, "config.json")
        with suppress(EntryNotFoundError):
            hf_hub_download(name, _SIDECAR)
    except Exception as error:  # The library lets its HTTP client's own errors through.
        raise UserError(
            f"{name} is not a path here, and Hugging Face gave no config.json for it (a gated "
            f"model needs HF_TOKEN): {str(error).strip().partition(chr(10))[0]}"
        ) from error
    return Path(path)


def _model_name(path: Path) -> str:
    if path.name != "config.json":
        return path.stem
    in_hub_cache = (part for part in path.parts if part.startswith("models--"))
    return next(in_hub_cache, path.parent.name).rpartition("--")[2]
