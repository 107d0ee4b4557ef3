"""A server's own recording as a trace."""

from collections import Counter
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING

from patcher.lab.workload.prefix_tree import PrefixTree
from patcher.lab.workload.trace import Request, Trace
from patcher.policy.recorder.layout import FILE_PATTERN, KIND

if TYPE_CHECKING:
    from patcher.lab.workload.recording_files import Recording


def is_recording(path: Path) -> bool:
    try:
        if path.is_dir():
            return any(path.glob(f"{FILE_PATTERN}*"))
        if not path.is_file():  # A pipe can be read only once.
            return False
        with path.open("rb") as file:
            return path.match(f"{FILE_PATTERN}.gz") or f'"{KIND}"'.encode() in file.read(64)
    except OSError:
        return False


def read_recording(path: Path) -> Trace:
    # Imported late: other traces are read without the extra that this needs.
    from patcher.lab.workload.recording_files import load_recording

    return as_trace(load_recording(path))


def recorded_drafts(path: Path) -> dict[str, object] | None:
    """What it says of the last server's speculative decoding. None if that had none."""
    from patcher.lab.workload.recording_files import load_recording

    recording = load_recording(path)
    header = recording.latest
    if not header.draft_tokens:
        return {} if "speculative decoding" in header.unmodelled else None  # as format 2 says it
    drafts: dict[str, object] = {
        "draft_method": header.draft_method or "eagle",
        "draft_tokens": header.draft_tokens,
    }
    alike = (row for own, row in recording.requests if own.draft_tokens == header.draft_tokens)
    rows = [row for row in alike if row.decode_steps]
    if drafted := sum(row.drafts for row in rows):
        steps = sum(row.decode_steps for row in rows)
        accepted = sum(row.output_tokens - 1 for row in rows) - steps
        drafts["draft_acceptance"] = round(min(1, max(0, accepted / drafted)), 4)
        drafts["draft_share"] = round(min(1, drafted / steps / header.draft_tokens), 4)
    return drafts


def as_trace(recording: "Recording") -> Trace:
    """A request's id is its position in the recording."""
    from patcher.lab.workload.recording_links import find_links, prefix_nodes

    rows = [row for _, row in recording.requests]
    links, tree = find_links(recording.requests), PrefixTree()
    nodes = prefix_nodes([row.prompt_tokens for row in rows], links, tree)
    turns = Counter(link.session for link in links)
    usual_output = median_low([row.output_tokens for row in rows if row.output_tokens] or [1])
    requests = []
    for at, (row, link, node) in enumerate(zip(rows, links, nodes, strict=True)):
        request = Request(
            str(at),
            (row.arrival - rows[0].arrival) / 1e6,
            row.prompt_tokens,
            row.output_tokens or min(usual_output, row.max_tokens or 1),
            row.priority,
            node,
            session=f"s{link.session}" if turns[link.session] > 1 else None,
            service_tier=row.service_tier,
            target_ttft_ms=row.target_ttft_ms,
            target_itl_ms=row.target_itl_ms,
            tenant=row.tenant,
            prompt_logprobs=row.skips_cache,
        )
        if link.session != at:
            before = rows[link.earlier]
            think_s = (row.arrival - before.arrival - before.finished) / 1e6
            request = request._replace(after=(str(link.earlier),), think_s=think_s)
        requests.append(request)
    notes = list(recording.notes)
    if unanswered := sum(row.first_token is None for row in rows):
        notes.append(f"requests with no answer, given the median output length: {unanswered:,}")
    block = recording.latest.hash_block_size if any(row.blocks for row in rows) else None
    return Trace(recording.name, KIND, requests, tree, block, notes=tuple(notes))
