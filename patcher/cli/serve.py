"""`vllm-prefill serve`: resolve the knobs, then become `vllm serve`."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from typing import NoReturn

from patcher.errors import UserError
from patcher.serve.gaudi import variables as gaudi
from patcher.serve.knobs import profiles
from patcher.serve.launch.gaudi import write_buckets
from patcher.serve.launch.options import EXTRA_ARGS
from patcher.serve.launch.plan import SETTABLE, VLLM_SERVE, Launch, plan_launch
from patcher.serve.launch.secrets import REDACTED, SECRETS, redact
from patcher.serve.launch.user import fit_to_user

USAGE = """\
usage: vllm-prefill serve [--print] [vllm serve arguments]

Resolve and validate the knobs, then exec `vllm serve`. The command line beats the
environment, which beats the profile. --print shows the result and stops.
"""


def main(argv: list[str]) -> int:
    # No argparse here: every word but --print belongs to vLLM.
    if "-h" in argv or "--help" in argv:
        _print_help()
        if shutil.which(VLLM_SERVE[0]):
            _exec([*VLLM_SERVE, "--help"], os.environ)
        return 0
    launch = plan_launch([word for word in argv if word != "--print"], os.environ)
    if "--print" in argv:
        _print_launch(launch)
        return 0
    lines = [*launch.notes, *fit_to_user(launch.environ)]
    if settings := launch.settings:
        lines += settings.notes
        if launch.buckets:
            path = launch.environ[gaudi.BUCKET_FILE] = write_buckets(launch.buckets)
            lines.append(f"{gaudi.BUCKET_FILE}={path}")
        lines += [*(f"WARNING: {each}" for each in settings.warnings), _shown_command(launch)]
    for line in lines:
        print(f"vllm-prefill serve: {line}", file=sys.stderr)
    _exec(launch.command, launch.environ)


def _exec(command: list[str], environ: Mapping[str, str]) -> NoReturn:
    sys.stdout.flush()
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        raise UserError(
            f"cannot run `{command[0]}` from PATH: {error.strerror}; "
            "install vLLM, or activate the environment that has it"
        ) from None


def _shown_command(launch: Launch) -> str:
    return shlex.join(redact(launch.command))


def _print_launch(launch: Launch) -> None:
    print(_shown_command(launch), end="\n\n")
    for note in launch.notes:
        print(f"note: {note}")
    if not (settings := launch.settings):
        print(
            "No variable changes the command: the arguments pass through unchanged, and unchecked."
        )
        return
    rows = [("VARIABLE", "VALUE", "SOURCE")]
    for knob in SETTABLE:
        if setting := settings.get(knob):
            source = setting.source if setting.explicit else f"profile {settings.profile}"
            rows.append((knob.variable, str(setting.value), source))
        else:
            rows.append((knob.variable, "-", "default"))
    rows += [(name, REDACTED, "environment") for name in SECRETS.values() if name in launch.environ]
    _print_rows(rows)
    for note in settings.notes:
        print(f"note: {note}")
    for warning in settings.warnings:
        print(f"WARNING: {warning}")
    if launch.buckets:
        print(f"\n{gaudi.BUCKET_FILE} would name this file:", *launch.buckets, sep="\n")


def _print_help() -> None:
    print(USAGE)
    _print_rows(
        [
            (profiles.VARIABLE, f"{', '.join(profiles.shipped_profiles())}, or a YAML file"),
            *((knob.variable, knob.meaning) for knob in SETTABLE),
            (EXTRA_ARGS, "More arguments for vLLM, quoted as for a shell"),
            *gaudi.MEANINGS.items(),
        ]
    )
    print()


def _print_rows(rows: list[tuple[str, str]] | list[tuple[str, str, str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
