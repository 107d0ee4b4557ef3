"""Give the verdict of a recorded trial, or set two recordings or saved results side by side."""

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from patcher.cli.html_arguments import add_html_arguments, check_html, write_html
from patcher.cli.target_arguments import add_target_arguments, targets_from_arguments
from patcher.errors import UserError
from patcher.lab.report.comparison import TERMS, target_lines
from patcher.lab.report.difference_text import difference_rows, difference_verdict
from patcher.lab.report.simulation_text import format_knobs
from patcher.lab.report.tenant_text import format_tenants
from patcher.lab.report.text import format_table, paragraph, printable
from patcher.lab.report.trial_text import trial_facts, trial_json, trial_notes, trial_rows
from patcher.lab.report.trial_verdict import trial_verdict
from patcher.lab.results import Summary, Targets
from patcher.lab.results.differences import CONFIDENCE, differences, has_same_settings, is_paired
from patcher.lab.results.recorded import recorded_run
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.saved import load_saved
from patcher.lab.results.summarise import judged_again
from patcher.lab.results.summary import DEFAULT_SHORT_TOKENS, FORMAT
from patcher.lab.results.trial import conclude
from patcher.lab.results.trial_evidence import gather
from patcher.lab.workload.recording import as_trace, is_recording
from patcher.lab.workload.recording_files import load_recording

_NOTABLY_MORE = 1.2


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    return _two_runs(args) if args.b else _trial(args)


def _trial(args: argparse.Namespace) -> int:
    path = Path(args.a)
    check_html(args, path)
    if not (is_recording(path) or os.path.isdir(path)):  # noqa: PTH112
        raise UserError(f"{path} is not a recording; name a trial's folder, or two runs to compare")
    recording, targets = load_recording(path), targets_from_arguments(args)
    evidence = gather(recording, targets, args.short_tokens or DEFAULT_SHORT_TOKENS)
    conclusion = conclude(evidence.cells)
    verdict, facts = trial_verdict(evidence, conclusion), list(trial_facts(evidence))
    notes = [*trial_notes(evidence, conclusion), *recording.notes]
    if args.json:
        print(json.dumps(trial_json(evidence, conclusion, [*facts, *notes]), indent=2))
    else:
        header, *rows = trial_rows(evidence, conclusion)
        table = [format_table(header, rows)] if rows else []
        print(_filled(verdict), _filled(facts), *table, _filled(notes), sep="\n\n")
    if args.html:
        from patcher.lab.report.html.trial import trial_page

        write_html(args, trial_page(evidence, conclusion, facts, notes))
    return 0


def _filled(lines: list[str]) -> str:
    return "\n".join(map(paragraph, lines))


def _two_runs(args: argparse.Namespace) -> int:
    sources = {"A": args.a, "B": args.b}
    check_html(args, *(_split(source)[0] for source in sources.values()))
    notes: list[str] = []
    runs = {name: _load(source, notes) for name, source in sources.items()}
    # A run without its requests cannot be judged anew, so the other follows it.
    saved = [run.summary for run in sorted(runs.values(), key=lambda run: bool(run.results))]
    targets = targets_from_arguments(args) or _saved_targets(saved)
    short_tokens = args.short_tokens or saved[0]["short_tokens"]
    runs = {name: _judged(sources[name], run, targets, short_tokens) for name, run in runs.items()}
    a, b = runs.values()
    found = differences(a, b, targets)
    notes += _traffic_notes(a, b)
    verdict = list(difference_verdict(found, a, b))
    lines = [*(_heading(name, sources[name], run) for name, run in runs.items()), *notes]
    if args.json:
        report = {
            "format": FORMAT,
            "verdict": verdict,
            "same_settings": has_same_settings(a, b),
            "confidence": CONFIDENCE,
            "paired": is_paired(a.results, b.results),
            "notes": notes,
            "differences": [each.as_json() for each in found],
            "runs": [
                {"name": name, "source": sources[name], "policy": run.policy, "knobs": run.knobs}
                | dict(run.summary)
                for name, run in runs.items()
            ],
        }
        print(json.dumps(report, indent=2))
    else:
        summaries = {name: run.summary for name, run in runs.items()}
        header, *rows = difference_rows(found, short_tokens)
        tables = [format_table(header, rows), *format_tenants(summaries)]
        print(_filled(verdict), *tables, "", sep="\n\n", end="")
        print(*map(printable, [*lines, TERMS, *target_lines(summaries)]), sep="\n")
    if args.html:
        from patcher.lab.report.html.pages import compare_page

        write_html(args, compare_page(runs, found, targets, lines))
    return 0


def _split(source: str) -> tuple[Path, str | None]:
    path, mark, name = source.rpartition("#")
    # Path.exists raises on a name that is too long.
    return (Path(path), name) if mark and not os.path.exists(source) else (Path(source), None)  # noqa: PTH110


def _load(source: str, notes: list[str]) -> ReportedRun:
    path, name = _split(source)
    if not (is_recording(path) or os.path.isdir(path)):  # noqa: PTH112
        return load_saved(path, name)
    recording = load_recording(path)
    notes += recording.notes
    if recording.blocks:
        notes.append(
            f"{source} holds a trial, so it mixes stock and the policy. "
            f"For the verdict, run `vllm-prefill compare {source}`."
        )
    if any(header.knobs != recording.latest.knobs for header, _ in recording.requests):
        notes.append(
            f"{source} was recorded under several settings. Only the last is shown."
            " For a clean comparison, record each setting in a folder of its own."
        )
    return recorded_run(recording, as_trace(recording))


def _saved_targets(summaries: list[Summary]) -> Targets | None:
    limits = [summary["targets"] for summary in summaries if summary["targets"]]
    if len(limits) == 2 and limits[0] != limits[1]:
        raise UserError("A and B were saved with different targets; give --ttft-ms or --tpot-ms")
    known: Mapping[str, float | None] = limits[0] if limits else {}
    try:
        return Targets(**known) if known else None  # type: ignore[arg-type]
    except TypeError as error:
        raise UserError(f"the saved targets are damaged: {error}") from error


def _judged(source: str, run: ReportedRun, targets: Targets | None, short: int) -> ReportedRun:
    summary = run.summary
    if summary["short_tokens"] == short and summary["targets"] == (targets and asdict(targets)):
        return run
    if not run.results:
        raise UserError(
            f"{source} was saved without each request's times, so it can be compared only under "
            "the targets and --short-tokens that it was saved with"
        )
    return replace(run, summary=judged_again(summary, run.results, targets, short))


def _heading(name: str, source: str, run: ReportedRun) -> str:
    knobs = "" if run.policy == ReportedRun.policy else f"; {format_knobs(run.knobs)}"
    return f"{name}: {source}, {run.summary['requests']:,} requests, {run.summary['times']}{knobs}."


def _traffic_notes(a: ReportedRun, b: ReportedRun) -> Iterator[str]:
    if not (a.results and b.results):
        return
    if is_paired(a.results, b.results):
        yield "Both had the same prompt lengths, so requests are compared in pairs."
    measures = {
        "request rate": [_rate(run) for run in (a, b)],
        "mean prompt length": [fmean(r.prompt_tokens for r in run.results) for run in (a, b)],
    }
    for name, values in measures.items():
        if min(values) > 0 and max(values) > _NOTABLY_MORE * min(values):
            times = values[1] / values[0]
            yield f"B's {name} is {times:.2f} times A's. That alone may explain a difference."


def _rate(run: ReportedRun) -> float:
    arrivals_s = [result.arrival_s for result in run.results]
    return len(arrivals_s) / span_s if (span_s := max(arrivals_s) - min(arrivals_s)) else 0.0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-prefill compare", description=__doc__)
    parser.add_argument(
        "a",
        metavar="A",
        help="a RECORD_TRACE folder, or the --json of replay, simulate or tune; "
        "FILE#NAME chooses one of several runs",
    )
    parser.add_argument(
        "b", nargs="?", metavar="B", help="likewise; leave it out if A holds a trial"
    )
    add_target_arguments(parser)
    parser.set_defaults(short_tokens=None)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_html_arguments(parser)
    return parser
