"""Runs in the JSON that `replay`, `simulate` and `tune` print."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.results.record import RequestResult
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.summary import FORMAT, Summary, upgraded
from patcher.lab.workload.readers.fields import RowError, show
from patcher.lab.workload.readers.json_rows import parse_object
from patcher.lab.workload.readers.lines import Lines

with needs_analysis_extra("saving or reading results"):
    import msgspec

_REQUIRED = {"id": str, "arrival_s": float, "prompt_tokens": int}
_OPTIONAL = {
    **dict.fromkeys(("scheduled_s", "first_token_s", "finish_s", "cut_off_s"), float | None),
    **dict.fromkeys(("alone_s", "target_ttft_ms", "target_itl_ms"), float | None),
    **dict.fromkeys(("error", "service_tier", "tenant"), str | None),
    "output_tokens": int,
    "refused": bool,
}
_Saved = msgspec.defstruct(
    "_Saved",
    [
        *((name, list[kind]) for name, kind in _REQUIRED.items()),  # type: ignore[valid-type]
        *((name, list[kind], []) for name, kind in _OPTIONAL.items()),  # type: ignore[valid-type]
    ],
)


def per_request(results: Sequence[RequestResult]) -> dict[str, list[object]]:
    """For a run's `per_request` field, from which `compare` draws its intervals."""
    columns = {name: [getattr(r, name) for r in results] for name in _REQUIRED | _OPTIONAL}
    return {
        name: [round(value, 6) if isinstance(value, float) else value for value in column]
        for name, column in columns.items()
        if name in _REQUIRED or any(value is not None and value is not False for value in column)
    }


def load_saved(path: Path, name: str | None = None) -> ReportedRun:
    """`name` chooses among several runs. A run saved without its requests has no `results`."""
    try:
        document = parse_object("".join(Lines(path).read()), "expected one JSON object")
        if document.get("format") != FORMAT:
            raise RowError(f"expected format {FORMAT}, found {show(document.get('format'))}")
        runs = msgspec.convert(document.get("runs", [document]), list[dict[str, Any]])
        run = _choose(path, runs, name)
        return ReportedRun(
            msgspec.convert(upgraded(run), Summary),
            _results(run["per_request"]) if "per_request" in run else [],
            msgspec.convert(run.get("policy", ReportedRun.policy), str),
            msgspec.convert(run.get("knobs", {}), dict[str, object]),
        )
    except (RowError, msgspec.ValidationError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is neither a recording nor the --json of replay, simulate or tune: {error}"
        ) from error


def _choose(path: Path, runs: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    chosen = [run for run in runs if name in (None, run.get("name"))]
    if len(chosen) != 1:
        names = ", ".join(show(run.get("name")) for run in runs)
        raise UserError(f"choose one run of {path}, as '{path}#NAME'; it has {names}")
    return chosen[0]


def _results(saved: object) -> list[RequestResult]:
    columns = {k: v for k, v in msgspec.structs.asdict(msgspec.convert(saved, _Saved)).items() if v}
    if columns and {len(column) for column in columns.values()} != {len(columns.get("id", ()))}:
        raise RowError("the lists of per_request differ in length")
    rows = zip(*columns.values(), strict=True)
    return [RequestResult(**dict(zip(columns, row, strict=True))) for row in rows]
