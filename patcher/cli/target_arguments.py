"""The latency-target arguments of every command that reports latencies."""

import argparse
from dataclasses import fields, replace

from patcher.cli.numbers import non_negative_float, positive_float, positive_int
from patcher.lab.results.summary import DEFAULT_SHORT_TOKENS
from patcher.lab.results.targets import WORKLOAD_TARGETS, Targets


def add_target_arguments(parser: argparse.ArgumentParser, *, time_alone: bool = True) -> None:
    """Pass `time_alone=False` where the command cannot know a request's time alone."""
    group = parser.add_argument_group("targets")
    for metric, meaning in (("ttft", "time to first token"), ("tpot", "time per output token")):
        group.add_argument(
            f"--{metric}-ms", type=positive_float, metavar="MS", help=f"limit on the {meaning}"
        )
        group.add_argument(
            f"--{metric}-ideal-ms",
            type=non_negative_float,
            metavar="MS",
            help=f"the {metric.upper()} that earns a full score (default: 0)",
        )
    if time_alone:
        group.add_argument(
            "--ttft-alone-multiple",
            dest="alone_multiple",
            type=non_negative_float,
            metavar="X",
            help="add X times a request's TTFT on an idle server to its TTFT limit",
        )
    group.add_argument(
        "--short-tokens",
        type=positive_int,
        default=DEFAULT_SHORT_TOKENS,
        metavar="N",
        help="report prompts of up to N tokens apart from longer ones "
        f"(default: {DEFAULT_SHORT_TOKENS})",
    )


def targets_from_arguments(args: argparse.Namespace) -> Targets | None:
    """Without a limit on the command line, a built-in workload's own targets apply."""
    values = {field.name: getattr(args, field.name, None) for field in fields(Targets)}
    given = {name: value for name, value in values.items() if value is not None}
    default = WORKLOAD_TARGETS.get(getattr(args, "trace", ""))
    if default and args.ttft_ms is None and args.tpot_ms is None:
        return replace(default, **given)
    return Targets(**given) if given else None
