"""Describe a trace: its arrivals, lengths, sessions, reusable prefixes and working set."""

import argparse
import json
import sys
from pathlib import Path

from patcher.cli.html_arguments import add_html_arguments, check_html, write_html
from patcher.cli.numbers import positive_int, token_count
from patcher.cli.trace_arguments import (
    add_pacing_arguments,
    add_trace_arguments,
    trace_from_arguments,
)
from patcher.files import check_writable
from patcher.lab.engine.shape import ModelShape
from patcher.lab.report.text import printable
from patcher.lab.report.trace_text import format_description, trace_heading
from patcher.lab.workload.describe import DEFAULT_THRESHOLD, describe
from patcher.lab.workload.native import export_trace
from patcher.lab.workload.recording import is_recording


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    check_html(args, args.export)
    if args.export:
        check_writable(args.export, overwrite=args.force)
    trace = trace_from_arguments(args)
    if args.export:
        export_trace(trace, args.export, overwrite=args.force)
        print(printable(f"Wrote {args.export}"), file=sys.stderr)
    description = describe(trace, args.threshold, args.kv_tokens or _kv_tokens(Path(args.trace)))
    if args.json:
        print(json.dumps(description, indent=2))
    else:
        print(trace_heading(trace), format_description(description), sep="\n\n")
    if args.html:
        from patcher.lab.report.html.pages import trace_page

        write_html(args, trace_page(trace, description))
    return 0


def _kv_tokens(source: Path) -> int:
    if not is_recording(source):
        return ModelShape.kv_tokens
    from patcher.lab.workload.recording_files import load_recording

    return load_recording(source).latest.kv_tokens


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-prefill trace", description=__doc__)
    add_trace_arguments(parser)
    add_pacing_arguments(parser)
    parser.add_argument(
        "--kv-tokens",
        type=token_count,
        metavar="N",
        help="the KV cache to set the working set against, with any host tier (default: a "
        f"recording's own, else the reference machine's {ModelShape.kv_tokens:,})",
    )
    parser.add_argument(
        "--threshold",
        "--long-prefill-token-threshold",
        type=positive_int,
        default=DEFAULT_THRESHOLD,
        metavar="T",
        help="count prompts of more than T tokens as long (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--export", type=Path, metavar="FILE", help="save the requests, without text, as JSONL"
    )
    add_html_arguments(parser)
    return parser
