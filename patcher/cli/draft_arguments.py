"""The arguments that describe speculative decoding. A recording supplies what they leave out."""

import argparse
from pathlib import Path
from typing import Any

from patcher.cli.numbers import share, token_count
from patcher.cli.trace_arguments import names_a_recording
from patcher.errors import UserError
from patcher.lab.engine.shape import DRAFT_METHODS
from patcher.lab.workload.recording import recorded_drafts

DRAFT_FLAGS = ("draft_method", "draft_tokens", "draft_acceptance")


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculative decoding (default: as recorded, or none)")
    group.add_argument("--draft-method", choices=DRAFT_METHODS, help="default: eagle")
    group.add_argument(
        "--draft-tokens",
        type=lambda text: 0 if text == "0" else token_count(text),
        metavar="N",
        help="vLLM's num_speculative_tokens; 0 for no speculation",
    )
    group.add_argument(
        "--draft-acceptance",
        type=share,
        metavar="SHARE",
        help="of drafted tokens; vLLM logs it as the draft acceptance rate",
    )


def drafts_from_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Fields of the model's shape. They are worked out once, as a recording is slow to read."""
    if "drafts" not in args:
        given = {name: value for name in DRAFT_FLAGS if (value := getattr(args, name)) is not None}
        args.drafts = given if args.draft_tokens == 0 else _with_the_recorded(args, given)
    return dict(args.drafts)


def _with_the_recorded(args: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    name = getattr(args, "recorded", None) or getattr(args, "trace", None)
    has_recording = name and names_a_recording(str(name))
    recorded = recorded_drafts(Path(str(name))) if has_recording else None
    drafts = (recorded or {}) | given
    if (given or recorded is not None) and not drafts.keys() >= set(DRAFT_FLAGS[1:]):
        fix = "give both --draft-tokens and --draft-acceptance, or --draft-tokens 0"
        why = f"{name} is of a server with speculative decoding, but lacks its acceptance; "
        raise UserError(fix if recorded is None else why + fix)
    return drafts
