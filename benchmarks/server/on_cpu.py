"""`make serve-cpu`: a real patched server on this machine, set up as Compose would set it up."""

import contextlib
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.server.serving import (
    CHAT_MODEL,
    CPU_ARGUMENTS,
    CPU_ENVIRONMENT,
    REPOSITORY,
    SERVE,
    cpu_tree,
    environment_for,
)
from patcher.errors import UserError
from patcher.lab.engine.shape import engine_environment
from patcher.lab.engine.trees import patched_tree
from patcher.serve.gaudi import variables as gaudi
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.launch import default_profile, trial
from patcher.serve.launch.options import EXTRA_ARGS

DEFAULTS = CPU_ENVIRONMENT | {
    "MODEL": CHAT_MODEL,
    "SHUTDOWN_TIMEOUT": "60",
    default_profile.VARIABLE: default_profile.COMPOSE_PROFILE,
    trial.FOLDER_VARIABLE: "/traces",
}
# What the container's folders stand for, in the checkout.
MOUNTS = {"/traces": "build/traces", "/configs": "configs"}


def variables_in(checkout: Path, shell: Mapping[str, str]) -> dict[str, str]:
    """The shell's, then those of `.env`, then the defaults. An empty one counts as unset."""
    given = EnvFile(checkout / ".env").variables() | dict(shell)
    variables = given | {name: given.get(name) or value for name, value in DEFAULTS.items()}
    variables[EXTRA_ARGS] = f"{CPU_ARGUMENTS} {given.get(EXTRA_ARGS, '')}"
    for name in ("PROFILE", "LIVE_PROFILE", "RECORD_TRACE", trial.FOLDER_VARIABLE):
        for inside, outside in MOUNTS.items():
            if (path := Path(variables.get(name, ""))).is_relative_to(inside):
                variables[name] = str(checkout / outside / path.relative_to(inside))
    return variables | dict.fromkeys(gaudi.MEANINGS, "") | engine_environment()


def main(arguments: list[str]) -> int:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UserError("this build of vLLM runs only on x86-64 Linux; use `make up CPU=1`")
    variables, folder = variables_in(REPOSITORY, os.environ), REPOSITORY / "build/serve-cpu"
    folder.mkdir(parents=True, exist_ok=True)
    environment = environment_for(patched_tree(cpu_tree()), folder, variables)
    command = [*SERVE, *arguments, "--host", "127.0.0.1"]
    # In a group of its own, or Ctrl-C would kill the workers under the requests in flight.
    server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, process_group=0)
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.default_int_handler)
    try:
        return server.wait()
    except KeyboardInterrupt:
        print("\nserve-cpu: stopping; Ctrl-C again drops the requests in flight", file=sys.stderr)
        server.terminate()
        return server.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        print(f"serve-cpu: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
