"""Finds single requests in a recording, and says what was measured of them."""

import heapq
from typing import Any

from patcher.errors import UserError
from patcher.lab.sim.calibration.recorded_server import RecordedServer
from patcher.lab.workload.recording_files import Recording
from patcher.policy.recorder.request_ids import digest_of_client_id, digest_of_engine_id


def slowest(recording: Recording, count: int) -> list[dict[str, Any]]:
    positions = range(len(recording.requests))
    found = heapq.nlargest(count, positions, key=lambda at: _waited_s(recording, at))
    return [measured(recording, at) for at in found]


def measured(recording: Recording, position: int) -> dict[str, Any]:
    header, row = recording.requests[position]
    block = RecordedServer(recording, header).block_at(row.arrival)
    policy = header.knobs.get("prefill_policy", "stock")
    return {
        "request": str(position),
        "arrival": row.arrival / 1e6,
        "prompt_tokens": row.prompt_tokens,
        "answered": row.first_token is not None,
        "waited_s": _waited_s(recording, position),
        "spent_s": {cause: us / 1e6 for cause, us in (row.spent or {}).items()},
        "policy": "stock" if block and block.stock else policy,
        "in_trial": block is not None,
    }


def find_request(recording: Recording, name: str) -> tuple[str, list[str]]:
    """Its position, and notes. `name` is that, or the id that the log or the client saw."""
    if name.isdecimal():
        return name, []
    engines = {header.engine for header, _ in recording.requests}
    digests = {e: (digest_of_client_id(name, e), digest_of_engine_id(name, e)) for e in engines}
    rows = enumerate(recording.requests)
    if not (found := [at for at, (header, row) in rows if row.id_digest in digests[header.engine]]):
        raise UserError(
            f"{recording.name} has no request with the id {name!r}. A request is recorded once it "
            "has ended, and recordings before format 3 hold no ids"
        )
    position = max(found, key=lambda at: _waited_s(recording, at))
    note = f"{len(found):,} requests have that id; {position} is the slowest."
    return str(position), [note] if found[1:] else []


def _waited_s(recording: Recording, position: int) -> float:
    row = recording.requests[position][1]
    return (row.finished if row.first_token is None else row.first_token) / 1e6
