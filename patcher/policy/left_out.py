"""What the patch could not fit into this vLLM, and the knobs that depend on it."""

from .knobs import BESIDES, KNOBS

# `patch` fills this in, in the copy that it writes.
LEFT_OUT: tuple[str, ...] = ()

NEEDS = {knob.argument: knob.needs for knob in KNOBS + BESIDES if knob.needs}
# vLLM's Rust front end takes the place of the code that these patch.
IN_THE_PYTHON_FRONT_END = ("refusals", "request-targets")
