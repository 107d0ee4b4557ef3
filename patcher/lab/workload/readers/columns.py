"""Find a row's values by their roles."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from json import loads

from patcher.lab.workload.readers.fields import field_name, token_count
from patcher.lab.workload.readers.json_rows import Row

PARTS = ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
_Steps = list[tuple[str, str]]  # At each level of a path: the next key, and all the rest as one.


class Columns:
    def __init__(self, paths: Mapping[str, Sequence[str]]) -> None:
        self.name = {role: names[0] for role, names in paths.items()}  # The last that had a value.
        self.found: set[str] = set()
        # A dotted path may be one key of the row, or lead into the value of its first part.
        self._tries = [
            (field_name(key), _steps(rest), role, path)
            for role, names in paths.items()
            for path in names
            for key, rest in dict.fromkeys([(path, ""), path.partition(".")[::2]])
        ]
        self._keys: tuple[str, ...] = ()
        self._present = self._tries

    def may_have(self, row: Row, wanted: str) -> bool:
        return any(key in row for key, _, role, _ in self._tries if role == wanted)

    def keep_to_last(self, role: str) -> None:
        """From now on, try no other name for the role."""
        self._tries = [t for t in self._tries if t[2] != role or t[3] == self.name[role]]
        self._keys = ()

    def read(self, row: Row) -> Row:
        if (keys := tuple(row)) != self._keys:
            self._keys, self._present = keys, [t for t in self._tries if t[0] in row]
            self.name |= {role: path for _, rest, role, path in self._present[::-1] if not rest}
        values: Row = {}
        opened: dict[int, Row] = {}
        for key, rest, role, path in self._present:
            if role not in values:
                value = _lookup(row[key], rest, opened) if rest else row[key]
                if value is not None and value != "":
                    values[role], self.name[role] = value, path
        self.found.update(values)
        return values

    def count(self, values: Row, role: str, minimum: int = 0) -> int:
        return token_count(values.get(role), self.name[role], minimum)

    def complete_usage(self, values: Row) -> None:
        """Add to a row's lengths the cached and the reasoning tokens that its log counts apart."""
        if "prompt_tokens" not in values or values.keys().isdisjoint(PARTS):
            return
        prompt, output, read, written, reasoning = (
            self.count(values, role) if role in values else 0
            for role in ("prompt_tokens", "output_tokens", *PARTS)
        )
        # Anthropic's `input_tokens` lacks them. LiteLLM adds them to its `prompt_tokens`.
        if (
            field_name(self.name["prompt_tokens"]).endswith("input_tokens")
            or read + written > prompt
        ):
            values["prompt_tokens"] = prompt = prompt + read + written
        # OpenAI and vLLM count reasoning as output; xAI and gateways to Gemini only in the total.
        total = self.count(values, "total_tokens") if "total_tokens" in values else None
        if reasoning > output or (reasoning and total == prompt + output + reasoning):
            values["output_tokens"] = output + reasoning


def _steps(path: str) -> _Steps:
    parts = path.split(".") if path else []
    return [(field_name(part), field_name(".".join(parts[at:]))) for at, part in enumerate(parts)]


def _lookup(value: object, steps: _Steps, opened: dict[int, Row]) -> object:
    """It finds keys that have dots themselves. `opened` keeps each object's fields by its id."""
    for key, whole in steps:
        if (fields := opened.get(id(value))) is None:
            fields = opened[id(value)] = _fields(value)
        if whole in fields or key not in fields:
            return fields.get(whole)
        value = fields[key]
    return value


def _fields(value: object) -> Row:
    if isinstance(value, str):  # JSON that was logged as text.
        with suppress(ValueError, RecursionError):
            value = loads(value)
    return {field_name(key): v for key, v in value.items()} if isinstance(value, dict) else {}
