"""Collect a reader's rows in compact columns, and order them into a trace."""

from array import array
from collections import Counter
from collections.abc import Sequence

from patcher.errors import UserError
from patcher.workload.prefix_tree import PrefixTree
from patcher.workload.readers.fields import RowError, integer, show
from patcher.workload.readers.lines import Lines
from patcher.workload.readers.times import TimeColumn
from patcher.workload.trace import Request, Trace


class RowCollector:
    def __init__(self, name: str, lines: Lines, time_field: str, unit_s: float) -> None:
        self._name = name
        self._lines = lines
        self.times = TimeColumn(time_field, unit_s)
        self._prompts, self._outputs = array("i"), array("i")
        self._priorities, self._nodes = array("q"), array("i")
        self._ids: list[str | None] = []
        self._bodies: dict[int, str] = {}
        self._notes: Counter[str] = Counter()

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
        body: str | None = None,
    ) -> None:
        self.times.add(time, self._lines.number)
        rank = 0 if priority is None else integer(priority, "priority")
        if abs(rank) >= 2**63:
            raise RowError(f"priority: {show(rank)} is out of range")
        if request_id is not None and not isinstance(request_id, str | int | float):
            raise RowError(f"request_id: expected text or a number, found {show(request_id)}")
        if output_tokens == 0:
            self.note("no output tokens, counted as 1")
        if body is not None:
            self._bodies[len(self._ids)] = body
        self._ids.append(None if request_id in (None, "") else str(request_id))
        self._prompts.append(prompt_tokens)
        self._outputs.append(output_tokens or 1)
        self._priorities.append(rank)
        self._nodes.append(prefix_node)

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
            raise UserError(f"{self._name}: the file holds no requests")
        times = self.times.microseconds()
        order = array("i", sorted(range(len(times)), key=times.__getitem__))
        start, ids = times[order[0]], self._unique_ids()
        nodes = array("i", (renumbered[n] for n in self._nodes)) if renumbered else self._nodes
        requests = [
            Request(
                ids[row],
                (times[row] - start) / 1e6,
                self._prompts[row],
                self._outputs[row],
                self._priorities[row],
                tree.extend(nodes[row], self._prompts[row]),
                self._bodies.get(row),
            )
            for row in order
        ]
        notes = tuple(
            f"{count:,} {'row' if count == 1 else 'rows'}: {assumption}"
            for assumption, count in self._notes.items()
        )
        return Trace(
            self._name, format_name, requests, tree, block_tokens, synthetic, estimated, notes
        )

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
