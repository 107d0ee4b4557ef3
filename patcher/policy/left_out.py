"""What the patch could not fit into this vLLM, and the knobs that depend on it."""

# `patch` fills this in, in the copy that it writes.
LEFT_OUT: tuple[str, ...] = ()

NEEDS: dict[str, str] = {
    "record_trace": "recorder",
    "shed_late": "refusals",
    "min_target_itl_ms": "request-targets",
    "min_target_ttft_ms": "request-targets",
}
# vLLM's Rust front end takes the place of the code that these patch.
IN_THE_PYTHON_FRONT_END = ("refusals", "request-targets")
