"""`vllm-prefill patch`"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from patcher import __version__
from patcher.errors import UserError
from patcher.rewrite import operations
from patcher.rewrite.errors import TreeConflict, UnsupportedSource
from patcher.rewrite.install import Install, find_install
from patcher.rewrite.releases import TESTED_RELEASES, is_tested
from patcher.rewrite.rules import RULES
from patcher.rewrite.status import State, Status

CHECK_EXIT_CODES = {State.PATCHED: 0, State.UNPATCHED: 1}
REPAIRABLE = (State.PARTIAL, State.OTHER_VERSION)


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    report: dict[str, Any] = {"format": 1, "action": args.action, "tool_version": __version__}
    try:
        install = find_install(args.root)
        report |= _describe(install)
        _warn(install, args)
        report |= _run(install, args.action)
        _judge_left_out(report, args)
    except (UserError, OSError) as cause:
        error = cause if isinstance(cause, UserError) else UserError(str(cause))
        if args.json:
            print(json.dumps(report | {"error": str(error), "exit_code": error.exit_code}))
        raise error from None
    print(json.dumps(report, indent=2) if args.json else _text(report))
    return int(report["exit_code"])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-prefill patch",
        description="Rewrite an installed vLLM so that prompts can share a step.",
        epilog="Exit codes: 0 done or fully patched; 1 --check found it unpatched; 2 usage, or no "
        "vLLM found; 3 partly patched, edited since, patched by another version, or the saved "
        "originals are gone; 4 source not supported, nothing written; 5 could not write, "
        "nothing changed. On an untested release, an optional feature that does not fit is "
        "named and left out, with exit code 0.",
    )
    parser.add_argument(
        "--root",
        type=Path,
        metavar="DIR",
        help="the vllm package or the folder that holds it (default: this interpreter's)",
    )
    actions = parser.add_mutually_exclusive_group()
    for action, meaning in (
        ("check", "verify the patch; writes nothing"),
        ("diff", "print the patch as a unified diff; writes nothing"),
        ("revert", "restore stock vLLM"),
    ):
        actions.add_argument(
            f"--{action}", dest="action", action="store_const", const=action, help=meaning
        )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--require-tested",
        action="store_true",
        help="exit 4, rather than warn, on a vLLM release that this tool was not tested with",
    )
    parser.set_defaults(action="patch")
    return parser


def _describe(install: Install) -> dict[str, Any]:
    return {
        "path": str(install.package),
        "vllm_version": install.version,
        "tested": is_tested(install.version),
        "other_installs": [str(other) for other in install.others],
    }


def _warn(install: Install, args: argparse.Namespace) -> None:
    for other in install.others:
        print(f"warning: a second vLLM on the path is left alone: {other}", file=sys.stderr)
    if is_tested(install.version) or args.action == "revert":
        return
    untested = (
        f"vLLM {install.version} is untested; "
        f"this tool was tested with {TESTED_RELEASES[0]} to {TESTED_RELEASES[-1]}"
    )
    if args.require_tested:
        raise UnsupportedSource(
            f"{untested}. Nothing was written. To go ahead, leave out --require-tested "
            "(in an image build, set ALLOW_UNTESTED=1)."
        )
    print(f"warning: {untested}", file=sys.stderr)


def _judge_left_out(report: dict[str, Any], args: argparse.Namespace) -> None:
    left_out = report["left_out"]
    if args.action == "diff":  # its output must stay a patch
        for line in _left_out_lines(left_out):
            print(f"warning: {line}", file=sys.stderr)
    # A tree patched while its release was untested may lack what the release must now have.
    elif left_out and (args.require_tested or (report["tested"] and args.action == "patch")):
        raise UnsupportedSource(f"{'; '.join(_left_out_lines(left_out))}. Nothing was written.")


def _left_out_lines(left_out: dict[str, str]) -> list[str]:
    return [f"{feature} is left out: {reason}" for feature, reason in left_out.items()]


def _run(install: Install, action: str) -> dict[str, Any]:
    if action == "check":
        status = operations.check(install)
        exit_code = CHECK_EXIT_CODES.get(status.state, TreeConflict.exit_code)
        return _summary(status) | {"exit_code": exit_code}
    if action == "diff":
        status, diff, left_out = operations.diff(install)
        return _summary(status) | {"diff": diff, "left_out": left_out}
    status, changed = (operations.revert if action == "revert" else operations.patch)(install)
    exit_code = TreeConflict.exit_code if status.problems else 0
    return _summary(status) | {"changed": changed, "exit_code": exit_code}


def _summary(status: Status) -> dict[str, Any]:
    return {
        "state": status.state,
        "rules": _outcomes(status),
        "left_out": status.left_out,
        "problems": status.problems,
        "changed": [],
        "exit_code": 0,
    }


def _outcomes(status: Status) -> dict[str, str]:
    if not (status.record and status.patched):
        return {}
    made = status.record.edits_made
    outcomes = {rule.name: "applied" if made.get(rule.name) else "upstream" for rule in RULES}
    return outcomes | {rule.name: "left-out" for rule in RULES if rule.feature in status.left_out}


def _text(report: dict[str, Any]) -> str:
    if "diff" in report:
        return str(report["diff"]).removesuffix("\n")
    lines = [f"vLLM {report['vllm_version']} at {report['path']}: {report['state']}"]
    if report["action"] != "check":
        lines[0] += f" ({len(report['changed']) or 'no'} files changed)"
    lines += [f"  {name:<24}{outcome}" for name, outcome in report["rules"].items()]
    if "upstream" in report["rules"].values():
        lines.append("A rule marked upstream is not needed, as this vLLM already has its fix.")
    lines += [f"  {problem}" for problem in report["problems"]]
    lines += _left_out_lines(report["left_out"])
    if report["state"] in REPAIRABLE:
        lines.append("Run `vllm-prefill patch` to repair or upgrade it.")
    return "\n".join(lines)
