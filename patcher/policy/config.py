"""The knobs that a running policy reads. `settings` has validated them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .knobs import off_values
from .values import weights_by_name, weights_text

POLICIES = ("stock", "slots", "adaptive")
# Of the model length, as in the vLLM releases that had these flags.
_DEFAULT_LONG_SHARE = 0.04
# Under stock the threshold is vLLM's own, so the table of knobs gives it no policy.
SLOTS_KNOBS = (*off_values("slots"), "long_prefill_token_threshold")
_NOT_NUMBERS = ("policy", "by_priority", "tenant_header", "tenant_weights")


def policy_of(values: Mapping[str, Any]) -> str:
    """The policy that these knobs turn on. Where none is named, a target implies `adaptive`."""
    named = values.get("prefill_policy")
    if named == "adaptive" or (not named and values.get("target_itl_ms")):
        return "adaptive"
    return "slots" if values.get("max_num_partial_prefills", 1) > 1 else "stock"


def is_in_use(values: Mapping[str, Any]) -> bool:
    """Whether these knobs turn on anything of ours, or may later."""
    may_later = values.get("prefill_live_profile") or values.get("record_trace")
    return bool(may_later) or policy_of(values) != "stock"


def policy_name(scheduler_config: Any) -> str:
    return policy_of(vars(scheduler_config))


@dataclass(frozen=True)
class Config:
    policy: str
    by_priority: bool
    max_num_batched_tokens: int
    max_num_seqs: int
    max_num_partial_prefills: int
    max_long_partial_prefills: int
    long_prefill_token_threshold: int
    # From here on, 0 means unset.
    target_itl_ms: float
    target_ttft_ms: float
    min_target_itl_ms: float
    min_target_ttft_ms: float
    max_cold_wait_s: float
    shed_late: bool
    trial_minutes: float
    tenant_header: str  # Empty if tenants are not told apart.
    tenant_weights: Mapping[str, float]

    @staticmethod
    def of(scheduler: Any) -> "Config":
        knobs = scheduler.scheduler_config
        policy = policy_name(knobs) if knobs.enable_chunked_prefill else "stock"
        threshold = knobs.long_prefill_token_threshold
        if policy == "slots":
            usual = int(scheduler.max_model_len * _DEFAULT_LONG_SHARE)
            threshold = knobs.long_prompt_tokens or usual
        names = off_values("slots", "adaptive").keys() - {"prefill_policy"}
        ours: dict[str, Any] = {name: getattr(knobs, name) or 0 for name in names}
        ours["tenant_header"] = (knobs.tenant_header or "").lower()
        ours["tenant_weights"] = weights_by_name(text) if (text := knobs.tenant_weights) else {}
        return Config(
            policy,
            knobs.policy == "priority",
            scheduler.max_num_scheduled_tokens,
            knobs.max_num_seqs,
            long_prefill_token_threshold=threshold,
            trial_minutes=knobs.prefill_trial_minutes or 0,
            **(ours if policy == "slots" else ours | off_values("slots")),
        )

    def knobs(self) -> dict[str, float]:
        return {k: float(v) for k, v in vars(self).items() if k not in _NOT_NUMBERS}

    def log_line(self) -> str:
        is_adaptive = self.policy == "adaptive"
        shown = [
            f"{name}={value:.12g}"
            for name, value in self.knobs().items()
            if (not is_adaptive if name in SLOTS_KNOBS else value)
        ]
        if self.tenant_header:
            shown.append(f"tenant_header={self.tenant_header}")
        if self.tenant_weights:
            shown.append(f"tenant_weights={weights_text(self.tenant_weights)}")
        return " ".join((f"policy={self.policy}", *shown))
