"""Find the running `vllm serve` in /proc."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

PROC = Path("/proc")
_COMMANDS = (
    ("vllm", "serve"),
    ("vllm.entrypoints.cli.main", "serve"),
    ("-m", "vllm.entrypoints.openai.api_server"),
)


@dataclass(frozen=True)
class ServerProcess:
    words: list[str]
    """The arguments after `vllm serve`."""
    directory: Path


def find_server(pid: int | None = None, proc: Path = PROC) -> ServerProcess | None:
    """The server with this id, or else the one with the lowest: forks share its command line."""
    pids = [pid] if pid is not None else sorted(int(p.name) for p in proc.glob("[0-9]*"))
    for candidate in pids:
        folder = proc / str(candidate)
        try:
            command = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")[:-1]
        except OSError:
            continue  # It has exited.
        if (end := command_end(command)) and (pid or _shares_our_network(folder)):
            return ServerProcess(command[end:], folder / "cwd")
    return None


def _shares_our_network(process: Path) -> bool:
    """Containers that share a PID namespace see each other's servers, but cannot probe them."""
    try:
        return (process / "ns/net").readlink() == (PROC / "self/ns/net").readlink()
    except OSError:
        return True  # Another user's process does not tell.


def command_end(command: Sequence[str]) -> int:
    """Where the server's arguments start, or 0 if this is no command that starts one."""
    for position, (first, second) in enumerate(pairwise(command)):
        if (Path(first).name, second) in _COMMANDS:
            return position + 2
    return 0
