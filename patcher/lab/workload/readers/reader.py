"""Turn the rows of any layout into a trace."""

import json
import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from patcher.errors import UserError
from patcher.lab.workload.prefix_tree import ROOT
from patcher.lab.workload.readers import bodies
from patcher.lab.workload.readers.block_size import ID_BYTES, pack_ids
from patcher.lab.workload.readers.columns import Columns
from patcher.lab.workload.readers.fields import RowError, duration, show, token_count
from patcher.lab.workload.readers.json_rows import Row
from patcher.lab.workload.readers.layouts import REQUIRED, Layout
from patcher.lab.workload.readers.lines import Lines
from patcher.lab.workload.readers.nested import NO_GENERATION
from patcher.lab.workload.readers.prefixes import BlockPrefixes, TextPrefixes
from patcher.lab.workload.readers.rows import RowCollector, labels
from patcher.lab.workload.readers.times import TimeColumn
from patcher.lab.workload.tenants import Aliases
from patcher.lab.workload.trace import Trace

DEFAULT_OUTPUT_TOKENS = 256
_MODELS_NAMED = 8
_REQUIRED = frozenset(REQUIRED)


class Options(NamedTuple):
    tokenizer: str | None = None
    block_tokens: int | None = None  # Of `hash_ids`; otherwise inferred.
    keep_bodies: bool = False
    time_unit: str | None = None
    only_model: str | None = None
    columns: Mapping[str, str] = {}  # From roles, such as "arrival", to columns or dotted paths.
    named_tenants: Collection[str] = ()  # Only these keep their ids.


class _Turn(NamedTuple):
    row: int
    time: object
    history_tokens: int
    first_id: bytes


class Reader:
    def __init__(self, name: str, layout: Layout, lines: Lines, options: Options) -> None:
        self._name, self._layout, self._options = name, layout, options
        self._columns = Columns(layout.columns)
        self._body_column = Columns({"body": layout.columns.get("body", ("body",))})
        self._rows = RowCollector(name, lines, TimeColumn("", "s"))
        self._text = TextPrefixes(options.tokenizer if layout.has_text else None, self._rows.note)
        self._blocks = BlockPrefixes(options.block_tokens)
        self._aliases = Aliases(options.named_tenants)
        self._salts: defaultdict[str, str] = defaultdict(secrets.token_hex)
        self._lines, self._first_place = lines, (lines.path, lines.number)
        self._has_times: bool | None = None
        self._has_histories = False
        self._models: Counter[str] = Counter()
        self._last_turn: dict[str, _Turn] = {}

    def read(self, rows: Iterable[Row], container: str) -> Trace:
        # To wait for a turn that is left out is to wait for those that it waited for.
        rows_of: dict[str, list[int]] = {}
        for row in self._layout.unpack(rows):
            if "@after" in row:
                after = sorted({number for id_ in row["@after"] for number in rows_of[id_]})
                added = self._add(
                    row, {"after": after, "think_s": row["@think_s"]} if after else {}
                )
                rows_of[row["request_id"]] = after if added is None else [added]
            else:
                self._add(row, {})
        return self._finish(self._layout.name.format(container))

    def _add(self, row: Row, extras: Row) -> int | None:
        """The number that the row is given, unless it is left out."""
        if self._layout.has_text:
            row = row | {"body": bodies.body_of(row, self._body_column.read(row).get("body"))}
        values = self._columns.read(row)
        self._columns.complete_usage(values)
        if reason := row.get("@left_out") or self._reason_to_leave_out(row, values):
            self._rows.note(f"{reason}, left out")
            return None
        if model := str(values.get("model", "")):
            self._models[model] += 1
        if self._options.only_model not in (None, model):
            return None
        if "tenant" in values:
            values["tenant"] = self._aliases.name(values["tenant"])
        if not values.keys() <= _REQUIRED:
            extras.update(labels(values), request_id=values.get("request_id"))
            extras["priority"] = values.get("priority")
        add = self._add_text if self._layout.has_text else self._add_lengths
        # A LoRA adapter is asked for as a model.
        return add(row, values, (model, str(values.get("cache_salt"))), extras)

    def _reason_to_leave_out(self, row: Row, values: Row) -> str | None:
        layout = self._layout
        is_unanswered = layout.has_text and not values.get("output_tokens")
        if is_unanswered and not bodies.is_generation(row, row["body"]):
            return NO_GENERATION["@left_out"]
        if not layout.has_failures or ("prompt_tokens" not in values and layout.has_text):
            return None
        given = [role for role in ("output_tokens", "prompt_tokens") if role in values]
        if any(self._columns.count(values, role) for role in given):
            return None
        return "a failed request without tokens"

    def _add_lengths(self, row: Row, values: Row, scope: Hashable, extras: Row) -> int:
        prompt = self._columns.count(values, "prompt_tokens", minimum=1)
        output = self._columns.count(values, "output_tokens")
        ids = pack_ids(values["hash_ids"]) if "hash_ids" in values else b""
        session = extras.get("session") if self._layout.has_turns else None
        last, first_id = self._last_turn.get(session or ""), ids[:ID_BYTES]
        if last and (row.get("delay") not in (None, "") or "arrival" not in values):
            time = last.time
            extras |= {"after": [last.row], "think_s": duration(row, "delay") / 1000}
            repeats_history = first_id and first_id == last.first_id
            if not repeats_history and row.get("context_mode") != "message_array_with_responses":
                self._rows.note("a later turn, whose tokens are added to its session's history")
                prompt = token_count(prompt + last.history_tokens, "prompt length")
                extras["extends"], ids, first_id = last.row, b"", last.first_id
                self._has_histories = True
        else:
            time = self._time(values)
            if last:
                self._rows.note("a later turn with a time of its own, read as a whole prompt")
        node = ROOT
        if ids:
            node = self._blocks.add(ids, prompt, (scope, row.get("@scope")), row.get("@block_size"))
        number = self._rows.add(time, prompt, output, node, **extras)
        if session:
            self._last_turn[session] = _Turn(number, time, prompt + output, first_id)
        return number

    def _add_text(self, row: Row, values: Row, scope: Hashable, extras: Row) -> int:
        body, time = row["body"], self._time(values)
        each = bodies.one_for_each_prompt(body)
        answers = bodies.answer_count(body, len(each))
        recorded = self._columns.count(values, "prompt_tokens") if "prompt_tokens" in values else 0
        # A response's prompt begins with the history that the server stored.
        prompts = self._text.add(each, recorded, (scope, str(body.get("previous_response_id"))))
        if "output_tokens" in values:
            output = -(-self._columns.count(values, "output_tokens") // (answers * len(prompts)))
        elif (limit := bodies.output_limit(body)) is not None:
            output = limit
        else:
            self._rows.note(f"no max_tokens, counted as {DEFAULT_OUTPUT_TOKENS} output tokens")
            output = DEFAULT_OUTPUT_TOKENS
        if bodies.scores_prompt(body):
            extras["prompt_logprobs"] = True
        if answers * len(prompts) > 1:
            self._rows.note("several prompts or answers (n), counted as a request each")
        first = len(self._rows)
        name = extras.get("request_id") or first
        for prompt in prompts:
            if self._options.keep_bodies and prompt.body:
                extras["body"] = json.dumps(prompt.body | self._stand_in_salt(values))
            original = len(self._rows)
            for _ in range(answers):
                if number := len(self._rows) - first:
                    extras["request_id"] = f"{name}-n{number}"
                self._rows.add(time, prompt.tokens, output, prompt.node, extends=original, **extras)
        return first

    def _stand_in_salt(self, values: Row) -> Row:
        """It splits the cache alike, and a server's error cannot echo the real one."""
        if "cache_salt" not in values:
            return {}
        return {"cache_salt": self._salts[str(values["cache_salt"])]}

    def _time(self, values: Row) -> object:
        name = self._columns.name["arrival"]
        if self._has_times is None:
            self._has_times = "arrival" in values
            self._first_place = self._lines.path, self._lines.number
            if self._has_times:
                self._columns.keep_to_last("arrival")
                unit = self._layout.unit, self._layout.unit_is_certain, self._options.time_unit
                self._rows.times = TimeColumn(name, *unit)
        if self._has_times:
            return values.get("arrival")
        if "arrival" in values:
            found_at = f"line {self._lines.number} of {self._lines.path.name}"
            self._lines.path, line = self._first_place
            raise RowError(f"{name}: missing, though {found_at} has one; give all or none", line)
        self._rows.note(f"no {name}, so all arrive at once")
        return 0

    def _finish(self, format_name: str) -> Trace:
        only, models = self._options.only_model, self._models
        named = ", ".join(f"{show(m)} ({n:,})" for m, n in models.most_common(_MODELS_NAMED))
        if only is not None and only not in models:
            raise UserError(f"{self._name} has no model {show(only)}; it names {named or 'none'}")
        for role, path in self._options.columns.items():
            if role not in self._columns.found | self._body_column.found:
                raise UserError(f"{self._name}: no row has {show(path)}, which --columns names")
        if self._rows.times.may_be_days() and not self._layout.has_text:
            raise UserError(
                f"{self._name}: the times may be seconds or a spreadsheet's count of days; "
                "write dates like 2024-01-31 18:15:46.68, or pass --time-unit s"
            )
        tree, nodes, block = (self._text if self._layout.has_text else self._blocks).finish()
        block = block or (1 if self._has_histories else None)
        trace = self._rows.finish(
            format_name, tree, nodes, block_tokens=block, estimated=self._text.estimated
        )
        notes = list(trace.notes)
        if only is None and len(models) > 1:
            notes.append(
                f"requests for {len(models):,} models are read as one server's, with no prefix "
                f"shared between models: {named}; --only-model keeps one"
            )
        if self._aliases.given:
            notes.append(
                "a tenant's id may be a key, so tenants are numbered as they appear, unless "
                "TENANT_WEIGHTS or --show-tenants names them"
            )
        return replace(trace, notes=tuple(notes))
