"""Send a trace to a live OpenAI-compatible server, and measure it."""

import argparse
import asyncio
import json
import os
import secrets
import signal
import sys
from functools import partial

from patcher.cli.html_arguments import add_html_arguments, check_html, write_html
from patcher.cli.numbers import non_negative_int, share
from patcher.cli.progress import progress_bar
from patcher.cli.server_arguments import add_server_arguments, server_from_arguments
from patcher.cli.target_arguments import add_target_arguments, targets_from_arguments
from patcher.cli.trace_arguments import (
    add_pacing_arguments,
    add_trace_arguments,
    trace_from_arguments,
)
from patcher.lab.client.outcome import ReplayDetails, gate_failure
from patcher.lab.client.payloads import request_payload
from patcher.lab.client.replay import Replay, replay
from patcher.lab.client.server import Server
from patcher.lab.report.replay_text import format_replay, replay_remarks
from patcher.lab.report.trace_text import trace_heading
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.saved import per_request
from patcher.lab.results.summarise import distribution, summarise
from patcher.lab.workload import PromptBuilder, Trace
from patcher.serve.knobs.settings import read_explicit
from patcher.serve.knobs.table import TENANT_HEADER


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    check_html(args)
    header = read_explicit([TENANT_HEADER], vars(args), os.environ).value(TENANT_HEADER)
    targets = targets_from_arguments(args)
    server = server_from_arguments(args, str(header) if header else None)
    trace = trace_from_arguments(args, keep_bodies=True)
    print(trace_heading(trace), end="\n\n", file=sys.stderr if args.json else None, flush=True)
    model, run = asyncio.run(_run(args, trace, server))
    summary = summarise(run.results, "measured", targets, args.short_tokens)
    details = ReplayDetails(
        url=server.url,
        model=model,
        prompt_seed=args.prompt_seed,
        interrupted=run.interrupted,
        not_sent=len(trace.requests) - len(run.results),
        cut_short=run.cut_short,
        send_lag_ms=distribution([lag * 1000 for lag in run.send_lags_s]),
        tenant_header=server.tenant_header,
    )
    if args.json:
        source = {"name": trace.name, "synthetic": trace.synthetic, "estimated": trace.estimated}
        added = {"trace": source, "replay": details, "per_request": per_request(run.results)}
        print(json.dumps({**summary, **added}, indent=2))
    else:
        print(format_replay(summary, details))
    if args.html:
        from patcher.lab.report.html.pages import runs_page

        lines = [
            f"Times are measured by this client, on {model}.",
            *replay_remarks(summary, details),
        ]
        runs = {model: ReportedRun(summary, run.results)}
        write_html(args, runs_page("Replay of", trace, runs, targets, lines))
    if run.interrupted:
        return 128 + signal.SIGINT
    if failure := gate_failure(summary, args.fail_under):
        print(f"vllm-prefill replay: {failure}", file=sys.stderr)
        return 1
    return 0


async def _run(args: argparse.Namespace, trace: Trace, server: Server) -> tuple[str, Replay]:
    prompts = PromptBuilder(trace, args.token_range, args.prompt_seed)
    async with server:
        model = args.model or await server.default_model()
        payload_of = partial(
            request_payload, model=model, prompts=prompts, ignore_eos=args.ignore_eos
        )
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        with progress_bar(len(trace.requests), "requests") as advance:
            return model, await replay(trace, server, payload_of, stop, lambda _: advance(1))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-prefill replay", description=__doc__)
    add_trace_arguments(parser)
    add_pacing_arguments(parser)
    add_server_arguments(parser)
    add_target_arguments(parser, time_alone=False)
    parser.add_argument(
        "--fail-under",
        type=share,
        metavar="SHARE",
        help="exit 1 if a smaller share is inside the targets, or without targets, completes",
    )
    parser.add_argument(
        "--ignore-eos",
        action="store_true",
        help="make logged requests run to their max_tokens, as token prompts always do",
    )
    parser.add_argument(
        "--tenant-header",
        metavar="NAME",
        help="send each request's tenant in this header (default: $TENANT_HEADER)",
    )
    parser.add_argument(
        "--prompt-seed",
        type=non_negative_int,
        default=secrets.randbelow(2**31),
        metavar="N",
        help="seed of token prompts (default: a new one, so that no run warms the next's cache)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_html_arguments(parser)
    return parser
