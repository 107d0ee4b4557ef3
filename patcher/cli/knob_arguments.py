"""The knobs of `serve`, for the commands that simulate it."""

import argparse
import os
import sys

from patcher.lab.report.text import printable
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import KNOBS


def add_knob_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("knobs, as for serve: flags, then variables, then a profile")
    group.add_argument("--profile", help="a profile's name or path (default: $PROFILE)")
    for knob in KNOBS:
        # The first spelling names the attribute.
        spellings = dict.fromkeys((f"--{knob.name.replace('_', '-')}", knob.flag, f"--{knob.name}"))
        meaning = knob.meaning.replace("%", "%%")
        if knob.is_switch:
            group.add_argument(*spellings, action=argparse.BooleanOptionalAction, help=meaning)
        else:
            group.add_argument(*spellings, metavar="VALUE", help=meaning)


def settings_from_arguments(args: argparse.Namespace) -> Settings:
    settings = resolve(vars(args), os.environ, args.profile)
    for note in settings.notes:
        print(printable(f"note: {note}"), file=sys.stderr)
    return settings
