"""Turn arguments, variables and a profile into the `vllm serve` command to exec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patcher.serve.gaudi import variables as gaudi
from patcher.serve.knobs import profiles
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.settings import Settings, read_explicit
from patcher.serve.knobs.table import KNOBS, negated
from patcher.serve.launch import default_profile
from patcher.serve.launch.arguments import Arguments, read_arguments
from patcher.serve.launch.capture import fit_capture_size
from patcher.serve.launch.extra_args import join_extra_args
from patcher.serve.launch.flags import without
from patcher.serve.launch.gaudi import plan_buckets
from patcher.serve.launch.host_tier import fit_host_tier
from patcher.serve.launch.installed import fit_to_install
from patcher.serve.launch.options import EXTRA_ARGS, LIVE_PROFILE, MODEL, OPTIONS
from patcher.serve.launch.repeated_command import drop_repeated_command
from patcher.serve.launch.secrets import move_secrets
from patcher.serve.launch.threshold import check_threshold
from patcher.serve.launch.trial import prepare_trial

VLLM_SERVE = ("vllm", "serve")
PROFILE_KNOBS_FLAG = "--prefill-profile-knobs"
SETTABLE = KNOBS + OPTIONS


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environ: dict[str, str]
    settings: Settings | None
    """None when the arguments pass through untouched."""
    buckets: list[str] = field(default_factory=list)
    """The lines of the Gaudi bucket file to write first, if any."""
    notes: list[str] = field(default_factory=list)
    """About the arguments themselves; the settings have their own."""


def plan_launch(words: Sequence[str], environ: Mapping[str, str]) -> Launch:
    notes: list[str] = []
    words = drop_repeated_command(words, notes)
    if _passes_through(environ):
        return Launch([*VLLM_SERVE, *words], dict(environ), None, notes=notes)

    model, words = join_extra_args(words, environ, notes)
    arguments = read_arguments(words)
    settings = _resolve(model, arguments, environ)
    for_tier = fit_host_tier(settings, arguments)
    child_environ = dict(environ)
    secrets = move_secrets(arguments, child_environ, settings.notes)
    buckets = plan_buckets(settings, arguments, child_environ)
    needs_patch_flags = any(s.knob.patch_only or not s.explicit for s in settings.by_knob.values())
    patched = needs_patch_flags and fit_to_install(settings)

    command = [*VLLM_SERVE, *_setting_words(settings, arguments), *for_tier]
    from_profile = [k.argument for k in KNOBS if (s := settings.get(k)) and not s.explicit]
    if patched and from_profile:
        command += [PROFILE_KNOBS_FLAG, ",".join(from_profile)]
    if config := arguments.value("--config"):
        # As two words: vLLM silently ignores `--config=file`.
        command += ["--config", config]
    rewritten = {"--config", *(knob.flag for knob in SETTABLE)}
    rewritten |= {negated(knob.flag) for knob in SETTABLE if knob.is_switch}
    command += without(words, secrets + [f for f in arguments.typed if f.name in rewritten])
    return Launch(command, child_environ, settings, buckets, notes)


def _passes_through(environ: Mapping[str, str]) -> bool:
    variables = [EXTRA_ARGS, *gaudi.MEANINGS, *(knob.variable for knob in SETTABLE)]
    default = read_variable(environ, default_profile.VARIABLE)
    no_profile = (read_variable(environ, profiles.VARIABLE) or default) in (None, profiles.STOCK)
    return no_profile and not any(read_variable(environ, name) for name in variables)


def _resolve(model: str | None, arguments: Arguments, environ: Mapping[str, str]) -> Settings:
    given = {knob.name: arguments.given(knob) for knob in SETTABLE}
    given[MODEL.name] = model or given[MODEL.name]
    options = read_explicit(OPTIONS, given, environ)
    live_path = options.value(LIVE_PROFILE)
    where = f"{LIVE_PROFILE.variable} {live_path}"
    live = profiles.read_profile(Path(str(live_path)), where) if live_path else {}
    settings = default_profile.resolve_with_default(given, environ, live)
    settings.by_knob |= options.by_knob
    settings.notes += options.notes
    settings.notes += [
        f"vLLM before 0.28.0 ignores `{key}: false` in a --config file; "
        f"to turn off what is on by default, write `no-{key}: true`"
        for key in arguments.false_keys
    ]
    fit_capture_size(settings, arguments)
    check_threshold(settings)
    prepare_trial(settings, live, environ)
    if changed := [f"{k.variable}={v}" for k, v in live.items() if v != settings.value(k)]:
        settings.notes.append(f"{where} overrides these now: {', '.join(changed)}")
    return settings


def _setting_words(settings: Settings, arguments: Arguments) -> list[str]:
    # vLLM reads these from the file itself, and warns about a flag that it sees twice.
    left_in_file = {f.name for f in arguments.from_file} - {f.name for f in arguments.typed}
    left_in_file -= {knob.flag for knob in SETTABLE if arguments.uses(negated(knob.flag))}
    words = [str(model.value)] if (model := settings.get(MODEL)) else []
    for knob in SETTABLE:
        if knob is not MODEL and knob.flag not in left_in_file and (setting := settings.get(knob)):
            words += knob.words(setting.value)
    return words
