"""A Hugging Face config.json, whose keys go by several names."""

import json
from pathlib import Path
from typing import Any, NoReturn

from patcher.errors import UserError
from patcher.workload.readers.fields import show

_MAX_BYTES = 16 * 2**20
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")


class ModelConfig:
    def __init__(self, name: str, values: dict[str, Any], where: str = "config.json") -> None:
        self.name, self._where = name, where
        # A multimodal model nests its language model, but keeps dtype and quantisation outside.
        sections = (values.get(key) for key in _TEXT_SECTIONS)
        nested = next((each for each in sections if isinstance(each, dict)), values)
        self._values = values | {key: value for key, value in nested.items() if value is not None}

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

    def refuse(self, reason: str) -> NoReturn:
        raise UserError(
            f"cannot estimate from {self._where}: {reason}. "
            "`vllm-prefill calibrate --url` measures a running server instead"
        )


def read_config(path: Path) -> ModelConfig:
    """`path` is the file, or the model's folder."""
    try:
        if path.is_dir():
            path /= "config.json"
        with path.open("rb") as file:
            values = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}; give a model's config.json or its folder"
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a model's config.json: it holds {show(values)}")
    return ModelConfig(_model_name(path.absolute()), values, str(path))


def _model_name(path: Path) -> str:
    if path.name != "config.json":
        return path.stem
    in_hub_cache = (part for part in path.parts if part.startswith("models--"))
    return next(in_hub_cache, path.parent.name).rpartition("--")[2]
