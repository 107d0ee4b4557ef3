"""Decide each knob's value: command line, then environment, then profile."""

from collections.abc import Mapping

from patcher.serve.knobs import profiles
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.rules import reconcile
from patcher.serve.knobs.settings import Setting, Settings, Source, read_explicit
from patcher.serve.knobs.table import KNOBS


def resolve(
    command_line: Mapping[str, object], environ: Mapping[str, str], profile: str | None = None
) -> Settings:
    """Resolve and validate the knobs, or raise UserError.

    `command_line` maps knob names to text or numbers. None and other names are ignored, so
    `vars(namespace)` will do. `profile` takes the place of the PROFILE variable.
    """
    settings = read_explicit(KNOBS, command_line, environ)
    settings.profile = profile or read_variable(environ, profiles.VARIABLE)
    if settings.profile:
        for knob, value in profiles.load_profile(settings.profile).items():
            settings.by_knob.setdefault(knob, Setting(knob, value, Source.PROFILE))
    reconcile(settings)
    if settings.profile == profiles.STOCK and settings.policy != "stock":
        causes = ", ".join(str(s) for s in settings.by_knob.values() if s.knob.patch_only)
        settings.notes.append(
            f"the profile is stock, but the {settings.policy} policy is on because of {causes}"
        )
    return settings
