"""Lays a live profile over the knobs that the server started with: all of it, or none."""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..knobs import off_values
from ..values import Value
from ..vllm_view.release import Scheduler
from .live_file import LiveFile, parse
from .settings import THRESHOLD, check_supported, settle


class Rejected(ValueError):
    pass


class LiveProfile:
    def __init__(self, path: Path, scheduler: Scheduler) -> None:
        self.file = LiveFile(path)
        self._path = path
        self._scheduler = scheduler
        self._seen = self.file.settled
        knobs, config = scheduler.scheduler_config, scheduler.vllm_config
        self._at_start = {name: getattr(knobs, name) for name in off_values("slots", "adaptive")}
        self._at_start[THRESHOLD] = knobs.long_prompt_tokens or getattr(knobs, THRESHOLD)
        self._largest_step = scheduler.max_num_scheduled_tokens
        self._fixed = {
            "max_num_seqs": knobs.max_num_seqs,
            "max_cudagraph_capture_size": config.compilation_config.max_cudagraph_capture_size,
            "kv_offload_gib": config.cache_config.kv_offloading_size or 0,
        }

    @property
    def has_changed(self) -> bool:
        return self.file.settled is not self._seen

    def apply_first(self) -> None:
        """Nobody is writing it at start-up, so it need not prove that it is whole."""
        self.apply(must_look_whole=False)

    def apply(self, must_look_whole: bool = True) -> None:
        """Writes the knobs into the scheduler's own configuration, where stock reads them too."""
        self._seen = content = self.file.settled
        try:
            if must_look_whole and isinstance(content, bytes):
                _check_whole(content)
            values = parse(content)
            budget = self._step_budget(values)
            knobs = self._knobs(values)
        except ValueError as why:
            raise Rejected(f"the live profile {self._path} {str(why).rstrip('.')}.") from None
        changed = {name: getattr(knobs, name) for name in (*self._at_start, "long_prompt_tokens")}
        vars(self._scheduler.scheduler_config).update(changed)
        self._scheduler.max_num_scheduled_tokens = budget

    def _step_budget(self, values: dict[str, Value]) -> int:
        for name, value in self._fixed.items():
            if values.pop(name, value) != value:
                raise ValueError(f"changes {name} from {value}, which needs a restart")
        scheduler = self._scheduler
        at_start: int = scheduler.scheduler_config.max_num_batched_tokens
        budget = int(values.pop("max_num_batched_tokens", at_start))
        if budget > at_start:
            raise ValueError(
                f"raises max_num_batched_tokens above {at_start}, which needs a restart"
            )
        if budget < (least := min(at_start, _least_budget(scheduler))):
            raise ValueError(
                f"sets max_num_batched_tokens below {least}, the least that works here"
            )
        return min(budget, self._largest_step)

    def _knobs(self, values: dict[str, Value]) -> Any:
        """The start-up knobs of the policy that the file does not choose are dropped."""
        merged = dict(self._at_start)
        policy = values.get("prefill_policy") or ("adaptive" if "target_itl_ms" in values else None)
        slots = values.get("max_num_partial_prefills")
        if policy == "adaptive":
            merged |= off_values("slots") | {THRESHOLD: 0, "prefill_policy": policy}
        elif policy or slots:
            merged |= off_values("adaptive")
        if policy or slots:  # The user's own choice is refused, where a profile's would give way.
            merged["prefill_profile_knobs"] = ""
        if slots:
            long_slots = min(merged["max_long_partial_prefills"], slots)
            # With one slot, T would regain its stock meaning and cap every chunk.
            was_slots = self._at_start["max_num_partial_prefills"] > 1
            threshold = merged[THRESHOLD] if was_slots == (int(slots) > 1) else 0
            merged |= {"max_long_partial_prefills": long_slots, THRESHOLD: threshold}
        knobs = copy.copy(self._scheduler.scheduler_config)
        vars(knobs).update(merged | values, long_prompt_tokens=0)
        knobs.shed_late = bool(knobs.shed_late)
        config = vars(self._scheduler.vllm_config) | {"scheduler_config": knobs}
        try:
            settle(knobs, self._scheduler.max_model_len)
            check_supported(SimpleNamespace(**config))
        except ValueError as why:
            raise ValueError(f"cannot be used: {str(why).removeprefix('vllm-prefill: ')}") from None
        return knobs


def _check_whole(content: bytes) -> None:
    if not content.rstrip(b"\0").endswith((b"\n", b"\r")):
        raise ValueError("is empty or does not end with a line break, so it may be half-written")


def _least_budget(scheduler: Scheduler) -> int:
    """Every sequence's decode must fit in a step, and so must whatever cannot be split."""
    knobs = scheduler.scheduler_config
    if knobs.disable_chunked_mm_input or not knobs.enable_chunked_prefill:
        return int(knobs.max_num_batched_tokens)
    block = scheduler.cache_config.block_size if scheduler.need_mamba_block_aligned_split else 0
    decodes = knobs.max_num_seqs * (1 + scheduler.num_spec_tokens)
    alignment = getattr(scheduler, "prefill_chunk_alignment", 1)
    return int(max(block, decodes + alignment * (alignment > 1)))
