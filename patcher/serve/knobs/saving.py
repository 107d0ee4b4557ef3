"""Save knob values as a profile, into a `.env` file, or for Kubernetes."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from patcher.errors import UserError
from patcher.files import check_writable, write_text
from patcher.serve.knobs import profiles, vllm_flags
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.fleet import IMAGE, Fleet
from patcher.serve.knobs.table import KNOBS, KV_OFFLOAD, POLICY, SLOTS
from patcher.serve.knobs.vllm_flags import Flags, as_words

KUBERNETES_FORMS = ("env", "args")
_KUBERNETES_HEADING = "# From vllm-prefill, format 1. Copy these into a manifest or chart values.\n"


def is_profile(path: Path) -> bool:
    return path.suffix in (".yaml", ".yml")


def as_variables(knobs: Mapping[str, object]) -> dict[str, str | None]:
    """Variables that give these knobs and no other. None marks those that must be unset."""
    values = {k.variable: str(knobs[k.name]) if k.name in knobs else None for k in KNOBS}
    # Compose has a default profile, which would fill in the knobs that are unset here.
    return {profiles.VARIABLE: profiles.STOCK, **values}


def as_kubernetes(
    knobs: Mapping[str, object], flags: Flags, form: str, fleet: Fleet | None = None
) -> str:
    """A container's `env:` for our entrypoint, or its `args:` for a plain `vllm serve`."""
    document: dict[str, object] = {"replicas": fleet.replicas} if fleet else {}
    if form == "env":
        variables = as_variables(knobs) | (fleet.server_variables() if fleet else {})
        variables[vllm_flags.VARIABLE] = " ".join(as_words(flags))
        document[form] = [{"name": n, "value": _literal(v)} for n, v in variables.items() if v]
    else:
        words = [word for k in KNOBS if k.name in knobs for word in k.words(knobs[k.name])]
        if KV_OFFLOAD.name in knobs:
            words.append("--enable-prefix-caching")  # As `serve` adds it.
        words += as_words({**(fleet.server_options() if fleet else {}), **flags})
        words[:0] = [fleet.model] if fleet and fleet.model else []
        document[form] = list(map(_literal, words))
    if fleet and fleet.replicas > 1 and fleet.router_policy:
        document["routerPolicy"] = fleet.router_policy
    return _KUBERNETES_HEADING + yaml.safe_dump(document, sort_keys=False)


def _as_env(file: EnvFile, knobs: Mapping[str, object], flags: Flags, fleet: Fleet | None) -> str:
    variables = as_variables(knobs)
    if fleet:
        variables |= fleet.compose_variables()
        flags = {**dict.fromkeys(fleet.server_options()), **flags}  # A flag outranks its variable.
        if fleet.image and not file.variables().get(IMAGE):
            variables[IMAGE] = fleet.image
    return vllm_flags.with_flags(file.changed(variables), flags)


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")


def check_savable(path: Path, *, overwrite: bool, kubernetes: str | None = None) -> None:
    if path.is_file() and not overwrite and not (kubernetes or is_profile(path)):
        raise UserError(f"{path} exists; pass --force to change its knob lines, and no others")
    check_writable(path, overwrite=overwrite)
    if kubernetes:
        if not is_profile(path):
            raise UserError(f"Kubernetes values are YAML; name the file .yaml, not {path}")
        # A chart's own values file holds much that would be lost.
        if path.exists() and not path.read_bytes().startswith(_KUBERNETES_HEADING.encode()):
            raise UserError(f"{path} was not written by vllm-prefill, so it is not replaced")
    elif not is_profile(path):
        EnvFile(path)
    elif path.exists():
        try:
            profiles.read_profile(path, str(path))
        except UserError as error:
            raise UserError(f"{path} is not a profile, so it is not replaced: {error}") from None


def save_knobs(
    path: Path,
    knobs: Mapping[str, object],
    *,
    overwrite: bool,
    kubernetes: str | None = None,
    flags: Flags | None = None,
    fleet: Fleet | None = None,
) -> None:
    """`kubernetes` is one of KUBERNETES_FORMS. A profile has no place for `flags` or `fleet`."""
    check_savable(path, overwrite=overwrite, kubernetes=kubernetes)
    flags = {**vllm_flags.NO_SWITCH, **(flags or {})}
    if kubernetes:
        text = as_kubernetes(knobs, flags, kubernetes, fleet)
    elif is_profile(path):
        # As a live profile, one that named no policy would leave the server's own on.
        stock = {} if knobs.keys() & {POLICY.name, SLOTS.name} else {SLOTS.name: 1}
        text = yaml.safe_dump({"format": profiles.FORMAT, **knobs, **stock}, sort_keys=False)
    else:
        text = _as_env(EnvFile(path), knobs, flags, fleet)
    write_text(path, [text], overwrite=overwrite)
