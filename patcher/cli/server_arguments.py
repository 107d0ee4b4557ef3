"""The arguments of every command that talks to a live server."""

import argparse
import os

from patcher.cli.numbers import positive_float
from patcher.errors import UserError
from patcher.lab.client.payloads import DEFAULT_TOKEN_RANGE
from patcher.lab.client.server import Server

_API_KEY_VARIABLE = "VLLM_API_KEY"


def add_server_arguments(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    group = parser.add_argument_group("server")
    group.add_argument("--url", required=required, help="the server, as http://HOST:PORT")
    group.add_argument("--model", help="default: the first that the server lists")
    group.add_argument(
        "--api-key-env",
        metavar="NAME",
        help=f"the variable that holds the API key (default: {_API_KEY_VARIABLE})",
    )
    group.add_argument(
        "--timeout",
        type=positive_float,
        default=600,
        metavar="S",
        help="fail a request that takes longer than this in all (default: %(default)s)",
    )
    group.add_argument(
        "--token-range",
        type=_token_range,
        default=DEFAULT_TOKEN_RANGE,
        metavar="LOW:HIGH",
        help="the ids for token prompts, HIGH excluded "
        f"(default: {DEFAULT_TOKEN_RANGE.start}:{DEFAULT_TOKEN_RANGE.stop})",
    )


def server_from_arguments(args: argparse.Namespace, tenant_header: str | None = None) -> Server:
    api_key = os.environ.get(args.api_key_env or _API_KEY_VARIABLE)
    if args.api_key_env and not api_key:
        # Not named, in case the key itself was passed.
        raise UserError("the variable that --api-key-env names is empty or not set")
    return Server(args.url, api_key, args.timeout, tenant_header)


def _token_range(text: str) -> range:
    low, _, high = text.partition(":")
    if not (low.isdecimal() and high.isdecimal() and int(low) + 2 <= int(high) <= 2**31):
        raise argparse.ArgumentTypeError(f"expected two ids or more, as 1000:30000, not {text!r}")
    return range(int(low), int(high))
