"""Charts and compose files often pass the server's own command among its arguments."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from patcher.errors import UserError
from patcher.serve.launch.process import command_end

_SHELL = re.compile(r"(\S*/)?(ba|da)?sh -[a-z]*c |-l?c ")


def drop_repeated_command(words: Sequence[str], notes: list[str]) -> list[str]:
    """The arguments without a leading `vllm serve`, in any of its spellings."""
    if not words:
        return []
    first = Path(words[0]).name
    if _SHELL.match(" ".join(words)) or command_end(words[0].split()):
        raise UserError(
            "the arguments are a shell command, and no shell runs here; "
            "give the model and each of vLLM's arguments as an item of its own"
        )
    if words[0] == "serve" and not Path("serve").is_dir():
        length = 1
    elif (first, *words[1:2]) == ("vllm-prefill", "serve"):
        length = 2
    elif first in ("vllm", "-m") or first.startswith("python"):
        length = command_end(words)
    else:
        length = 0
    if length:
        notes.append(f"`{shlex.join(words[:length])}` is left out: the entrypoint already runs it")
    elif words[0] == "vllm" and not Path("vllm").is_dir():
        raise UserError("this command only serves; to run `vllm` otherwise, change the entrypoint")
    return list(words[length:])
