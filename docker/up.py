"""`make up`: start the Compose project, and fail as soon as a container exits.

Docker restarts a container that exits, so `up --wait` alone can wait through the whole start
period for a server that will never come up. Standard library only, as it runs on the host.
"""

from __future__ import annotations

import json
import subprocess
import sys
import threading
from collections.abc import Iterable

BAD_SETTING = 2  # the exit code of `vllm-prefill serve`
LOG_LINES = "40"


def main(compose: list[str]) -> int:
    # Before `up` replaces it, so that a typing error does not stop a server that works.
    dry_run = [*compose, "--progress", "quiet", "run", "--rm", "--no-TTY", "vllm", "--print"]
    checked = subprocess.run(dry_run, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    if checked.returncode == BAD_SETTING:
        return BAD_SETTING

    with (
        subprocess.Popen([*compose, "events", "--json"], stdout=subprocess.PIPE) as events,
        subprocess.Popen([*compose, "up", "--detach", "--wait"]) as up,
    ):
        threading.Thread(target=end_together, args=(up, events), daemon=True).start()
        if exited := first_to_exit(events.stdout or ()):
            up.terminate()
    if exited:
        subprocess.run([*compose, "stop", "--timeout", "0", exited])
        subprocess.run([*compose, "logs", "--tail", LOG_LINES, exited])
        print(f"{exited} exited while starting, and is now stopped.", file=sys.stderr)
    elif up.returncode:
        subprocess.run([*compose, "logs", "--tail", LOG_LINES])
    return 1 if exited or up.returncode else 0


def end_together(leader: subprocess.Popen[bytes], follower: subprocess.Popen[bytes]) -> None:
    leader.wait()
    follower.terminate()


def first_to_exit(events: Iterable[bytes]) -> str | None:
    """The service whose container starts and then exits. One that is replaced only exits."""
    started = set()
    for event in map(json.loads, events):
        if event["action"] == "start":
            started.add(event["id"])
        elif event["action"] == "die" and event["id"] in started:
            return str(event["service"])
    return None


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
