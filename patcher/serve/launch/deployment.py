"""What `docker compose up` would run now, and what would override a tuned setting."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from patcher.policy.values import Value
from patcher.serve.knobs import profiles
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.saving import as_variables, is_profile
from patcher.serve.knobs.settings import Settings, read_explicit
from patcher.serve.knobs.table import CAPTURE_SIZE, KNOBS, Knob
from patcher.serve.launch import default_profile
from patcher.serve.launch.arguments import Arguments
from patcher.serve.launch.capture import rival_setting
from patcher.serve.launch.extra_args import join_extra_args
from patcher.serve.launch.flags import find_flags
from patcher.serve.launch.options import EXTRA_ARGS, LIVE_PROFILE, MODEL_LENGTH

_MOUNTED_PROFILES = "/configs/"


class Deployment:
    """A `.env` file, under the shell's variables, as in Compose."""

    def __init__(self, env_file: Path, shell: Mapping[str, str]) -> None:
        self._path, self._shell = env_file, shell
        self._in_file = EnvFile(env_file).variables()
        self._environ = {**self._in_file, **shell}
        # Not read_arguments: a --config file's path is one inside the container.
        self._extra = Arguments(find_flags(join_extra_args([], self._environ)[1]), [], [])

    def settings(self, command_line: Mapping[str, object], profile: str | None) -> Settings | None:
        """None where nothing is set, and no Compose project is there to have a default."""
        given: dict[str, object] = {knob.name: self._extra.given(knob) for knob in KNOBS}
        given |= {name: value for name, value in command_line.items() if value is not None}
        environ = dict(self._environ)
        if profile := profile or read_variable(environ, profiles.VARIABLE):
            environ[profiles.VARIABLE] = self._on_the_host(profile)
        if self._path.with_name("compose.yaml").is_file():
            environ[default_profile.VARIABLE] = default_profile.COMPOSE_PROFILE
        live = {} if profile else self._live_knobs()
        settings = default_profile.resolve_with_default(given, environ, live)
        return settings if settings.by_knob or settings.profile else None

    def model_length(self) -> int | None:
        given = {MODEL_LENGTH.name: self._extra.value(MODEL_LENGTH.flag)}
        length = read_explicit([MODEL_LENGTH], given, self._environ).value(MODEL_LENGTH)
        return length if isinstance(length, int) else None

    def obstacles(self, saved: Path, knobs: Mapping[str, object]) -> Iterator[str]:
        """What the user must change for `saved` to give exactly `knobs`."""
        for name, wanted in as_variables(knobs).items():
            in_file, in_shell = (read_variable(each, name) for each in (self._in_file, self._shell))
            # Inside the tune service, the file's variables show up as the shell's too.
            if in_shell and in_shell not in (wanted, in_file):
                yield f"{name} is set in the shell, which overrides {saved}; unset it"
            if is_profile(saved) and name != profiles.VARIABLE and in_file not in (wanted, None):
                yield f"{name} is set in {self._path}, which overrides {saved}; remove it"
        for knob in KNOBS:
            if self._extra.given(knob) is not None:
                yield f"{EXTRA_ARGS} holds {knob.flag}, which overrides {saved}; remove it"
        if CAPTURE_SIZE.name in knobs and (rival := rival_setting(self._extra)):
            yield f"{EXTRA_ARGS} holds {rival}, which conflicts with {saved}; remove it"
        live = read_variable(self._environ, LIVE_PROFILE.variable)
        if live and Path(live).name != saved.name:
            yield f"{LIVE_PROFILE.variable} names {live}; any knob in it overrides {saved}"
        if self._extra.uses("--config"):
            yield f"{EXTRA_ARGS} names a --config file; any knob in it overrides {saved}"

    def _live_knobs(self) -> dict[Knob, Value]:
        """Empty if the file is one that only the container can see."""
        named = self._extra.value(LIVE_PROFILE.flag)
        named = named or read_variable(self._environ, LIVE_PROFILE.variable)
        if named and (path := Path(self._on_the_host(named))).is_file():
            return profiles.read_profile(path, f"{LIVE_PROFILE.variable} {named}")
        return {}

    def _on_the_host(self, profile: str) -> str:
        if profile.startswith(_MOUNTED_PROFILES) and not Path(profile).exists():
            return str(self._path.parent / profile.lstrip("/"))
        return profile
