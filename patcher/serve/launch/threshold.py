"""T caps each chunk in stock vLLM, but only says which prompts are long under `slots`."""

from patcher.errors import UserError
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import LONG_THRESHOLD, SLOTS
from patcher.serve.launch.options import MODEL_LENGTH


def check_threshold(settings: Settings) -> None:
    threshold, length = settings.get(LONG_THRESHOLD), settings.get(MODEL_LENGTH)
    if settings.policy != "slots" or not (threshold and threshold.explicit and threshold.value):
        return
    if length and length.value != "auto" and int(threshold.value) > int(length.value):
        raise UserError(
            f"{threshold} is above {length}; "
            f"set {LONG_THRESHOLD.variable} to {length.value} or less"
        )
    if (slots := settings.get(SLOTS)) and not slots.explicit:
        settings.warnings.append(
            f"{threshold} does not cap chunks under the profile {settings.profile}, where it only "
            "says which prompts are long, so streams may pause for longer. To keep the cap, set "
            f"PROFILE=stock. To bound the pauses by time, remove {LONG_THRESHOLD.flag} and set "
            f"PROFILE=adaptive. If you mean it, set {SLOTS.variable}={slots.value}"
        )
