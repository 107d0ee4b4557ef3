"""Join the EXTRA_ARGS variable to the command line. No shell ever sees it."""

import re
import shlex
from collections.abc import Mapping, Sequence

from patcher.errors import UserError
from patcher.serve.launch.flags import find_flags
from patcher.serve.launch.options import EXTRA_ARGS
from patcher.serve.launch.repeated_command import drop_repeated_command

_SEVERAL_ARGUMENTS = re.compile(r"-[^=\s]+\s|.*\s--")


def join_extra_args(
    words: Sequence[str], environ: Mapping[str, str], notes: list[str] | None = None
) -> tuple[str | None, list[str]]:
    """The model, if named, and the other arguments. Typed ones come last, so they win."""
    extra = _split(environ.get(EXTRA_ARGS, ""))
    extra_model, extra = _split_model(drop_repeated_command(extra, [] if notes is None else notes))
    model, typed = _split_model(words)
    return model or extra_model, extra + typed


def _split(text: str) -> list[str]:
    try:
        words = shlex.split(text)
        # `docker run --env-file` keeps the quotes around a whole value.
        if len(words) == 1 and (not words[0] or _SEVERAL_ARGUMENTS.match(words[0])):
            return shlex.split(words[0])
    except ValueError as error:
        raise UserError(
            f"{EXTRA_ARGS} cannot be split into arguments ({error}); quote it as for a shell"
        ) from None
    return words


def _split_model(words: Sequence[str]) -> tuple[str | None, list[str]]:
    # After any other flag, a bare word may be one more of that flag's values.
    for position in (0, *(flag.span.stop for flag in find_flags(words))):
        if position < len(words) and not words[position].startswith("-"):
            return words[position], [*words[:position], *words[position + 1 :]]
    return None, list(words)
