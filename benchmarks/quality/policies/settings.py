"""The settings that are compared. They have 256 sequences unless they say otherwise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from patcher.serve.knobs.resolve import resolve

TARGET_MS = 50


@dataclass(frozen=True)
class Setting:
    name: str
    arguments: tuple[tuple[str, object], ...] = ()
    patched: bool = False


_EXTRAS: dict[str, dict[str, object]] = {
    "": {},
    "adaptive T": {"long_prefill_token_threshold_adaptive": True},
    "window": {"cache_aware_admission_window": 64, "cache_aware_admission_threshold": 0.0},
}


def stock(
    budget: int, threshold: int = 0, extra: str = "", sequences: int = 256, queue: int | None = None
) -> Setting:
    threshold = threshold if threshold < budget else 0
    arguments = {
        "max_num_batched_tokens": budget,
        "long_prefill_token_threshold": threshold,
        "max_num_seqs": sequences,
        **({"max_num_queued_tokens": queue} if queue else {}),
        **_EXTRAS[extra],
    }
    words = [
        f"{budget}, T={threshold}",
        extra,
        f"{sequences} sequences" * (sequences != 256),
        f"queue {queue}" * bool(queue),
    ]
    return Setting(", ".join(filter(None, words)), tuple(arguments.items()))


def policy(profile: str, name: str = "", **knobs: object) -> Setting:
    settings = resolve({"max_num_seqs": 256} | knobs, {}, profile)
    arguments = ((knob.argument, setting.value) for knob, setting in settings.by_knob.items())
    return Setting(name or profile, tuple(arguments), patched=True)


def with_target(profile: str, target_ms: float, **knobs: object) -> Setting:
    return policy(profile, f"{profile}, {target_ms:g} ms", target_itl_ms=target_ms, **knobs)


def without_and_with_target(profile: str, **knobs: object) -> tuple[Setting, Setting]:
    return policy(profile, profile, **knobs), with_target(profile, TARGET_MS, **knobs)


@dataclass(frozen=True)
class Space:
    """Arguments of `stock`: each one's values in order, and where a search starts."""

    axes: Mapping[str, Sequence[Any]]
    start: Mapping[str, Any]


BUDGETS = (512, 1024, 2048, 4096, 8192)
THRESHOLDS = (32, 64, 128, 256, 512, 1024, 0)
# vLLM's choice on a GPU of 70 GB or more. It serves strictly in first-come order.
DEFAULTS = stock(8192)
ADAPTIVE = policy("adaptive")
SLOTS = policy("mixed", "slots, profile mixed")
FOR_LATENCY = Space(
    {"threshold": THRESHOLDS, "budget": BUDGETS, "extra": ("adaptive T", "", "window")},
    {"threshold": 128, "budget": 2048, "extra": ""},
)
