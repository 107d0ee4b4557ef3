"""The arguments that `tune` and `plan` share."""

import argparse
from pathlib import Path

from patcher.cli.html_arguments import add_html_arguments
from patcher.cli.numbers import share
from patcher.serve.knobs.saving import KUBERNETES_FORMS


def add_search_arguments(parser: argparse.ArgumentParser, saves: str) -> None:
    parser.add_argument(
        "--share",
        type=share,
        default=0.9,
        help="of requests that must be inside the targets (default: 90%%)",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"save {saves}")
    parser.add_argument(
        "--kubernetes", choices=KUBERNETES_FORMS, help="give it as a container's env: or args:"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_html_arguments(parser)
