"""Collect a reader's rows in compact columns, and order them into a trace."""

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

from patcher.errors import UserError
from patcher.lab.workload.prefix_tree import PrefixTree
from patcher.lab.workload.readers.fields import RowError, duration, integer, show
from patcher.lab.workload.readers.json_rows import Row
from patcher.lab.workload.readers.lines import Lines
from patcher.lab.workload.readers.times import TimeColumn
from patcher.lab.workload.tenants import tenant_name
from patcher.lab.workload.trace import Request, Trace


def labels(values: Row) -> Row:
    """A row's session, tenant, class and targets, where it has them, as fields of `Request`."""
    found: Row = {}
    if (session := values.get("session")) is not None:
        found["session"] = str(session)
    if values.get("tenant") not in (None, ""):
        found["tenant"] = tenant_name(values["tenant"])
    if (tier := values.get("service_tier")) not in (None, "auto", "default"):
        found["service_tier"] = str(tier)
    for target in ("target_ttft_ms", "target_itl_ms"):
        if target in values and (milliseconds := duration(values, target)):
            found[target] = milliseconds
    return found


class RowCollector:
    def __init__(self, name: str, lines: Lines, times: TimeColumn) -> None:
        self._name = name
        self._lines = lines
        self.times = times
        self._prompts, self._outputs = array("i"), array("i")
        self._priorities, self._nodes = array("q"), array("i")
        self._ids: list[str | None] = []
        self._extras: dict[int, dict[str, Any]] = {}
        self._extended: dict[int, int] = {}
        self._notes: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._ids)

    def note(self, assumption: str) -> None:
        """Count one more row of which the user should be told this."""
        self._notes[assumption] += 1

    def add(
        self,
        time: object,
        prompt_tokens: int,
        output_tokens: int,
        prefix_node: int,
        *,
        request_id: object = None,
        priority: object = None,
        extends: int | None = None,
        **extras: Any,
    ) -> int:
        """Returns the row's number. The prompt may go on from that of the row that it `extends`.

        `extras` are further fields of `Request`, with numbers of rows for `after`.
        """
        self.times.add(time, self._lines.number)
        rank = 0 if priority is None else integer(priority, "priority")
        if abs(rank) >= 2**63:
            raise RowError(f"priority: {show(rank)} is out of range")
        if request_id is not None and not isinstance(request_id, str | int | float):
            raise RowError(f"request_id: expected text or a number, found {show(request_id)}")
        if output_tokens == 0:
            self.note("no output tokens, counted as 1")
        row = len(self._ids)
        if extras:
            self._extras[row] = extras
        if extends is not None and extends != row:
            self._extended[row] = extends
        self._ids.append(None if request_id in (None, "") else str(request_id))
        self._prompts.append(prompt_tokens)
        self._outputs.append(output_tokens or 1)
        self._priorities.append(rank)
        self._nodes.append(prefix_node)
        return row

    def finish(
        self,
        format_name: str,
        tree: PrefixTree,
        renumbered: Sequence[int] | None = None,
        *,
        block_tokens: int | None = None,
        synthetic: bool = False,
        estimated: bool = False,
    ) -> Trace:
        """Whatever part of a prompt its prefix node does not cover is the request's own."""
        if not self._ids:
            raise UserError("; ".join([f"{self._name} holds no requests", *self._counted_notes()]))
        times, ids = self.times.microseconds(), self._unique_ids()
        for row, extras in self._extras.items():
            if after := extras.get("after"):
                earliest = max(times[earlier] for earlier in after) + round(extras["think_s"] * 1e6)
                times[row] = max(times[row], min(earliest, 2**62))
                extras["after"] = tuple(ids[earlier] for earlier in after)
        order = array("i", sorted(range(len(times)), key=times.__getitem__))
        start = times[order[0]]
        nodes = array("i", (renumbered[n] for n in self._nodes)) if renumbered else self._nodes
        requests = []
        for row in order:
            length = self._prompts[row]
            nodes[row] = tree.extend(nodes[self._extended.get(row, row)], length)
            arrival_s = (times[row] - start) / 1e6
            own = (ids[row], arrival_s, length, self._outputs[row], self._priorities[row])
            requests.append(Request(*own, nodes[row], **self._extras.get(row, {})))
        notes = (*self._counted_notes(), *filter(None, [self.times.note]))
        return Trace(
            self._name, format_name, requests, tree, block_tokens, synthetic, estimated, notes
        )

    def _counted_notes(self) -> list[str]:
        return [
            f"{count:,} {'row' if count == 1 else 'rows'}: {assumption}"
            for assumption, count in self._notes.items()
        ]

    def _unique_ids(self) -> list[str]:
        ids = [given or str(row) for row, given in enumerate(self._ids)]
        if any(self._ids):
            seen: set[str] = set()
            for row in range(len(ids)):
                if ids[row] in seen:
                    self.note("a repeated request_id, to which the row's number is added")
                while ids[row] in seen:
                    ids[row] += f"#{row}"
                seen.add(ids[row])
        return ids
