"""The options for several replicas behind a router."""

import argparse
from typing import Any

from patcher.cli.numbers import positive_int
from patcher.errors import UserError
from patcher.lab.sim.job import MOST_REPLICAS
from patcher.lab.sim.routing import DEFAULT_ROUTING, ROUTINGS


def add_fleet_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("replicas")
    group.add_argument(
        "--replicas",
        type=_replicas,
        default=1,
        metavar="N",
        help="servers behind a router, each with its own cache (default: 1)",
    )
    group.add_argument(
        "--routing",
        type=lambda text: text.replace("-", "_"),
        choices=ROUTINGS,
        default=DEFAULT_ROUTING,
        help="vllm-router's policy: in turn, by load, by prefix or by session "
        "(default: %(default)s)",
    )
    group.add_argument(
        "--data-parallel-size",
        type=_replicas,
        default=1,
        metavar="N",
        help="ranks of an MoE model in each server, which step together; the cost model is one "
        "rank's. For a dense model use --replicas (default: 1)",
    )


def fleet_fields(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of a job that these options set."""
    if args.replicas * args.data_parallel_size > MOST_REPLICAS:
        raise UserError(f"--replicas times --data-parallel-size must be at most {MOST_REPLICAS}")
    ranks = args.data_parallel_size
    return {"replicas": args.replicas, "routing": args.routing, "lock_step_ranks": ranks}


def _replicas(text: str) -> int:
    if (count := positive_int(text)) > MOST_REPLICAS:
        raise argparse.ArgumentTypeError(f"expected at most {MOST_REPLICAS}, not {text!r}")
    return count
