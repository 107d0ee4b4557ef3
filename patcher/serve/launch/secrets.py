"""Keep keys and tokens out of the command line, which `ps` shows and vLLM logs."""

from collections.abc import Sequence

from patcher.serve.knobs.environ import read_variable
from patcher.serve.launch.arguments import Arguments
from patcher.serve.launch.flags import Flag, find_flags

API_KEY = "VLLM_API_KEY"
SECRETS = {"--api-key": API_KEY, "--hf-token": "HF_TOKEN"}
REDACTED = "REDACTED"


def move_secrets(arguments: Arguments, environ: dict[str, str], notes: list[str]) -> list[Flag]:
    """Put each secret in `environ`, and return the flags that this makes needless."""
    moved = []
    for name, variable in SECRETS.items():
        was_set = variable in environ
        if value := read_variable(environ, variable):
            environ[variable] = value
        else:
            environ.pop(variable, None)
        uses = arguments.uses(name)
        secrets = uses[-1].values if uses else ()
        # A key in the --config file would beat the variable, so the flag has to stay.
        in_file = any(flag.name == name for flag in arguments.from_file)
        if len(secrets) == 1 and not in_file:
            environ[variable] = secrets[0]
            moved += uses
        elif secrets:
            notes.append(f"vLLM may log the value of {name}; prefer a single one, in {variable}")
        if variable == API_KEY and (was_set or uses) and not any(secrets or [value]):
            notes.append(f"{API_KEY} is empty, so the server asks for no key")
    return moved


def redact(words: Sequence[str]) -> list[str]:
    shown = list(words)
    for flag in find_flags(words):
        if flag.name in SECRETS:
            spelling, equals, _ = words[flag.span[0]].partition("=")
            shown[flag.span[0]] = f"{spelling}={REDACTED}" if equals else spelling
            for position in flag.span[1:]:
                shown[position] = REDACTED
    return shown
