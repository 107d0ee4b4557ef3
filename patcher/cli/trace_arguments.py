"""The arguments of every command that takes a trace."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

from patcher.cli.numbers import non_negative_float, non_negative_int, positive_float, positive_int
from patcher.lab.workload import Trace, load_trace
from patcher.lab.workload.builtin import WORKLOADS
from patcher.lab.workload.generated import EXAMPLE
from patcher.lab.workload.readers.times import UNITS_US
from patcher.lab.workload.recording import is_recording
from patcher.policy.values import weights_by_name
from patcher.serve.knobs.settings import Settings, read_explicit
from patcher.serve.knobs.table import TENANT_WEIGHTS


def add_trace_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    group = parser.add_argument_group("trace")
    group.add_argument(
        "trace",
        nargs="?" if optional else None,
        metavar="TRACE",
        help="a JSONL or CSV file, plain or gzip, a folder of them, or a generated workload: "
        + ", ".join([*WORKLOADS, EXAMPLE]),
    )
    group.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help="count text with this Hugging Face model's or folder's tokenizer (default: estimate)",
    )
    group.add_argument(
        "--skip", type=non_negative_int, default=0, metavar="N", help="drop the first N requests"
    )
    group.add_argument("--limit", type=positive_int, metavar="N", help="then keep the first N")
    group.add_argument(
        "--time-scale",
        type=non_negative_float,
        default=1.0,
        metavar="X",
        help="multiply arrival and think times by X: 2 halves the request rate",
    )
    group.add_argument(
        "--seed", type=non_negative_int, default=0, help="for a generated workload (default: 0)"
    )
    group.add_argument(
        "--trace-block-size",
        type=positive_int,
        metavar="TOKENS",
        help="tokens for each of a Mooncake file's hash_ids (default: inferred)",
    )
    group.add_argument(
        "--columns",
        type=_columns,
        default={},
        metavar="ROLE=NAME,...",
        help="a log's columns, or dotted paths into its JSON, as in "
        "arrival=A,prompt_tokens=B,output_tokens=C",
    )
    group.add_argument(
        "--time-unit", choices=UNITS_US, help="of a log's times (default: as its layout has them)"
    )
    group.add_argument("--only-model", metavar="NAME", help="keep a log's requests for this model")
    group.add_argument(
        "--show-tenants",
        default="",
        metavar="NAME,...",
        help="a log's tenants whose ids are no secret (default: those in TENANT_WEIGHTS)",
    )
    group.add_argument(
        "--raw-times",
        action="store_true",
        help="keep a coarse clock's times (default: spread arrivals evenly inside each tick)",
    )


def add_pacing_arguments(parser: argparse.ArgumentParser) -> None:
    """For commands that send the trace. `trace_from_arguments` applies them."""
    group = parser.add_argument_group("pacing")
    group.add_argument(
        "--concurrency",
        type=positive_int,
        metavar="N",
        help="closed loop: run N sessions, or requests, at a time, whatever their start times",
    )
    group.add_argument(
        "--max-pause-s",
        type=non_negative_float,
        metavar="S",
        help="shorten longer pauses between a session's turns to S seconds",
    )
    group.add_argument(
        "--time-limit-s",
        type=positive_float,
        metavar="S",
        help="end the run after S seconds; a request still waiting then counts",
    )


def names_a_recording(trace: str) -> bool:
    """A built-in workload wins over a folder of the same name."""
    return trace not in WORKLOADS and is_recording(Path(trace))


def trace_from_arguments(
    args: argparse.Namespace, settings: Iterable[Settings] = (), *, keep_bodies: bool = False
) -> Trace:
    """`settings` are those that it will run under, beside the command's own knobs."""
    trace = load_trace(
        args.trace,
        tokenizer=args.tokenizer,
        seed=args.seed,
        block_tokens=args.trace_block_size,
        keep_bodies=keep_bodies,
        raw_times=args.raw_times,
        time_unit=args.time_unit,
        only_model=args.only_model,
        columns=args.columns,
        named_tenants=_named_tenants(args, settings),
    )
    trace = trace.select(args.skip, args.limit).scale_time(args.time_scale)
    if "max_pause_s" in args:
        return trace.paced(args.concurrency, args.max_pause_s, args.time_limit_s)
    return trace


def _named_tenants(args: argparse.Namespace, settings: Iterable[Settings]) -> set[str]:
    own = read_explicit([TENANT_WEIGHTS], {}, os.environ)
    if TENANT_WEIGHTS.name in args:
        from patcher.serve.knobs.resolve import resolve

        own = resolve(vars(args), os.environ, args.profile)
    weights = [str(text) for each in (own, *settings) if (text := each.value(TENANT_WEIGHTS))]
    return set(map(str.strip, args.show_tenants.split(","))).union(*map(weights_by_name, weights))


def _columns(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    columns = {role.strip(): name.strip() for role, _, name in pairs}
    if len(columns) < len(pairs) or not all(columns.values()):
        raise argparse.ArgumentTypeError(f"expected ROLE=NAME for each role once, not {text!r}")
    return columns
