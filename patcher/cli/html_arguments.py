"""`--html`, for every command that reports."""

import argparse
import importlib
import sys
from pathlib import Path

from patcher.errors import UserError
from patcher.files import check_writable, write_text
from patcher.lab.report.text import printable


def add_html_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a self-contained report")
    parser.add_argument("--force", action="store_true", help="write to files that exist")


def check_html(args: argparse.Namespace, *others: Path | None) -> None:
    """Fail before the work, not after it. `others` are files that the page must not replace."""
    if not args.html:
        return
    used = (Path(args.trace), *others) if "trace" in args else others
    if args.html.resolve() in {path.resolve() for path in used if path}:
        raise UserError(f"this command already uses {args.html}; give --html another name")
    check_writable(args.html, overwrite=args.force)
    importlib.import_module("patcher.lab.report.html")


def write_html(args: argparse.Namespace, page: str) -> None:
    write_text(args.html, [page], overwrite=args.force)
    print(printable(f"Wrote {args.html}"), file=sys.stderr)
