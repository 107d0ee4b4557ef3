"""The settings that are compared. All run with 256 sequences."""

from dataclasses import dataclass

from patcher.knobs.resolve import resolve


@dataclass(frozen=True)
class Setting:
    name: str
    arguments: tuple[tuple[str, object], ...] = ()
    patched: bool = False


def stock(budget: int, threshold: int = 0, extra: str = "") -> Setting:
    options = {
        "": {},
        "adaptive T": {"long_prefill_token_threshold_adaptive": True},
        "window": {"cache_aware_admission_window": 32, "cache_aware_admission_threshold": 0.0},
    }
    arguments = {"max_num_batched_tokens": budget, "long_prefill_token_threshold": threshold}
    name = f"{budget}, T={threshold}" + (f", {extra}" if extra else "")
    return Setting(name, tuple((arguments | options[extra]).items()))


def policy(profile: str, name: str = "", **knobs: object) -> Setting:
    values = resolve({"max_num_seqs": 256} | knobs, {}, profile).values()
    return Setting(name or profile, tuple(values.items()), patched=True)


def adaptive(target_ms: float) -> Setting:
    return policy("adaptive", f"adaptive, {target_ms:g} ms", target_itl_ms=target_ms)


BUDGETS = (1024, 2048, 4096, 8192)
# vLLM's choice on a GPU of 70 GB or more. It serves strictly in first-come order.
DEFAULTS = stock(8192)
SLOTS = policy("mixed", "slots, profile mixed")
STOCK_SEARCH = (
    *(stock(budget, t) for budget in BUDGETS for t in (0, 128, 256, 512, 1024, 2048) if t < budget),
    *(stock(budget, 256, "adaptive T") for budget in BUDGETS),
    *(stock(budget, t, "window") for budget in (1024, 4096) for t in (0, 256)),
)
