"""Every knob, declared once. Its field, flag, variable, checks and docs row come from here."""

from dataclasses import dataclass
from typing import Any

from .values import (
    Parser,
    count,
    header_name,
    on_or_off,
    one_of,
    path,
    positive_number,
    size_or_zero,
    weights,
)


@dataclass(frozen=True)
class Knob:
    name: str  # In a profile. Its variable is this in upper case.
    meaning: str
    parser: Parser
    type: str | None = None  # Of the field that the patch adds. None for vLLM's own knobs.
    off: object = None  # That field's default.
    policy: str | None = None  # The policy that it belongs to.
    needs: str | None = None  # A feature of the patch that may be left out.
    vllm_name: str | None = None

    @property
    def argument(self) -> str:
        """The name in vLLM's `EngineArgs`."""
        return self.vllm_name or self.name

    @property
    def flag(self) -> str:
        return "--" + self.argument.replace("_", "-")


def _slots(name: str, meaning: str) -> Knob:
    return Knob(name, meaning, count(1, "2"), "int", 1, "slots")


def _adaptive(name: str, meaning: str, example: str, needs: str | None = None) -> Knob:
    return Knob(name, meaning, positive_number(example), "float | None", None, "adaptive", needs)


# What a profile may hold.
KNOBS = (
    Knob(
        "max_num_batched_tokens", "Tokens computed in one step: the budget", count(1, "4096 or 4K")
    ),
    Knob("max_num_seqs", "Requests running at once", count(1, "48")),
    Knob(
        "max_cudagraph_capture_size",
        "Largest batch, in tokens, that gets a CUDA graph",
        count(1, "96"),
    ),
    _slots(
        "max_num_partial_prefills", "P: requests that may be part-way through their prompt at once"
    ),
    _slots("max_long_partial_prefills", "L: how many of those may be long"),
    Knob(
        "long_prefill_token_threshold",
        "T: a prompt with more uncached tokens is long; 0 means 4% of the model length",
        count(0, "24576 or 24K"),
    ),
    Knob(
        "prefill_policy",
        "How prompts share the budget: slots or adaptive",
        one_of("slots", "adaptive"),
        'Literal["slots", "adaptive"]',
        off="slots",
        policy="adaptive",
    ),
    _adaptive("target_itl_ms", "Optional time between tokens to aim for, in milliseconds", "50"),
    Knob(
        "kv_offload_gib",
        "Host memory that keeps KV blocks evicted from the GPU, in GiB; 0 means none",
        size_or_zero("64"),
        vllm_name="kv_offloading_size",
    ),
    _adaptive(
        "max_cold_wait_s",
        "Seconds that an uncached prompt may be held back, so that sessions stay cached",
        "360",
    ),
    _adaptive("target_ttft_ms", "Time to first token to aim for, in milliseconds", "2000"),
    Knob(
        "shed_late",
        "Whether to refuse a request at once if it cannot meet its time to first token",
        on_or_off,
        "bool",
        off=False,
        policy="adaptive",
        needs="refusals",
    ),
    _adaptive(
        "min_target_ttft_ms",
        "Lowest time to first token that a request may ask for; unset, the server's target",
        "200",
        needs="request-targets",
    ),
    _adaptive(
        "min_target_itl_ms",
        "Lowest time between tokens that a request may ask for; unset, the server's target",
        "20",
        needs="request-targets",
    ),
    Knob(
        "tenant_header",
        "Header, set by a gateway, that names a request's tenant; tenants then share the machine",
        header_name,
        "str | None",
        policy="adaptive",
        needs="request-targets",
    ),
    Knob(
        "tenant_weights",
        "The tenants' shares, such as a=3,b=1; a tenant that is not named has 1",
        weights,
        "str | None",
        policy="adaptive",
    ),
)
TRIAL = Knob(
    "trial_minutes",
    "Minutes of traffic for which to alternate between stock and the policy; 0 means no trial",
    size_or_zero("120"),
    "float | None",
    vllm_name="prefill_trial_minutes",
)
# No change of policy may drop these unasked.
CLIENTS_RELY_ON = ("tenant_header", "shed_late")
# What a live profile may hold. A trial is no setting, so it is never tuned, saved or shipped.
LIVE_KNOBS = (*KNOBS, TRIAL)
# What the patch adds beside a profile's knobs.
BESIDES = (
    TRIAL,
    Knob(
        "record_trace",
        "Folder to record the traffic's lengths and times in, with no text",
        path,
        "str | None",
        needs="recorder",
    ),
    Knob(
        "live_profile",
        "Profile file that overrides the knobs, and is read again when it changes",
        path,
        "str | None",
        vllm_name="prefill_live_profile",
    ),
)


def off_values(*policies: str) -> dict[str, Any]:
    """These policies' knobs, each with the value at which it asks for nothing."""
    return {knob.name: knob.off for knob in KNOBS if knob.policy in policies}
