"""A run as a report shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from patcher.lab.results.record import RequestResult
from patcher.lab.results.summary import Summary


@dataclass(frozen=True)
class ReportedRun:
    summary: Summary
    results: Sequence[RequestResult]
    # A client cannot see a server's setting.
    policy: str = "unknown"
    knobs: Mapping[str, object] = field(default_factory=dict)
