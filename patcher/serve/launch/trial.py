"""A trial needs a policy to try, and a folder to record in."""

from collections.abc import Mapping

from patcher.errors import UserError
from patcher.policy.values import Value
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.settings import Setting, Settings, Source
from patcher.serve.knobs.table import POLICY, TRIAL, Knob
from patcher.serve.launch.options import LIVE_PROFILE, RECORD_TRACE

# Compose sets this and leaves RECORD_TRACE alone, so that nothing is recorded unasked.
FOLDER_VARIABLE = "PREFILL_TRIAL_FOLDER"


def prepare_trial(
    settings: Settings, live: Mapping[Knob, Value], environ: Mapping[str, str]
) -> None:
    """`live` is what the live profile holds now. With 0 minutes there, a trial may come later."""
    trial = settings.get(TRIAL) if settings.value(TRIAL) else None
    folder = read_variable(environ, FOLDER_VARIABLE)
    if folder and (trial or TRIAL in live) and not settings.get(RECORD_TRACE):
        settings.by_knob[RECORD_TRACE] = Setting(RECORD_TRACE, folder, Source.ENVIRONMENT)
        settings.notes.append(
            f"the traffic's lengths and times are recorded in {folder} for the trial"
        )
    if trial and settings.policy == "stock" and not settings.get(LIVE_PROFILE):
        raise UserError(
            f"{trial} needs a policy to try against stock; set PROFILE=adaptive or "
            f"{POLICY.variable}=adaptive"
        )
    if (trial or live.get(TRIAL)) and not settings.get(RECORD_TRACE):
        raise UserError(
            f"{trial or 'the trial in the live profile'} needs a folder to record in; "
            f"set {RECORD_TRACE.variable}"
        )
