"""Find a row's values by their roles."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from json import loads

from patcher.workload.readers.fields import field_name, token_count
from patcher.workload.readers.json_rows import Row


class Columns:
    def __init__(self, paths: Mapping[str, Sequence[str]]) -> None:
        self.name = {role: names[0] for role, names in paths.items()}  # The last that had a value.
        self.found: set[str] = set()
        # A dotted path may be one key of the row, or lead into the value of its first part.
        self._tries = [
            (field_name(key), rest, role, path)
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
        values: Row = {}
        for key, rest, role, path in self._present:
            if role not in values:
                value = row[key]
                if rest and key == "headers" and isinstance(value, dict):  # They have no case.
                    value, rest = {name.lower(): v for name, v in value.items()}, rest.lower()
                value = _lookup(value, rest)
                if value is not None and value != "":
                    values[role], self.name[role] = value, path
        self.found.update(values)
        return values

    def count(self, values: Row, role: str, minimum: int = 0) -> int:
        return token_count(values.get(role), self.name[role], minimum)


def _lookup(value: object, path: str) -> object:
    """It goes through JSON that was logged as text, and finds keys that have dots themselves."""
    while path:
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = loads(value)
        if not isinstance(value, dict):
            return None
        if path in value:
            return value[path]
        key, _, path = path.partition(".")
        value = value.get(key)
    return value
