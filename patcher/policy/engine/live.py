"""Lays a live profile over the knobs that the server started with: all of it, or none."""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..config import policy_of
from ..knobs import CLIENTS_RELY_ON, TRIAL, off_values
from ..values import Value
from ..vllm_view.release import Scheduler, limit_sequences
from .live_file import LiveFile, parse
from .settings import THRESHOLD, check_supported, settle

BUDGET, SEQUENCES = "max_num_batched_tokens", "max_num_seqs"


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
        self._most_running = getattr(knobs, "max_num_active_seqs", None) or knobs.max_num_seqs
        # The workers were built for these. They can do with less.
        self._most = {
            BUDGET: knobs.max_num_batched_tokens,
            SEQUENCES: knobs.max_num_seqs,
            "max_cudagraph_capture_size": config.compilation_config.max_cudagraph_capture_size,
        }
        self._fixed = {
            "kv_offload_gib": config.cache_config.kv_offloading_size or 0,
            # The front end reads it once. With another here, a request's body would be believed.
            "tenant_header": (knobs.tenant_header or "").lower() or None,
        }
        # The budget and the sequence count in force. The workers' configuration keeps its own.
        self.limits: dict[str, int] = {}
        self._is_draining = False
        self._trial_key: dict[str, Value | None] = {}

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
            limits = self._limits(values)
            trial_key = {TRIAL.name: values.pop(TRIAL.name)} if TRIAL.name in values else {}
            # Only a change of the key starts or ends a trial, so one that is over stays over.
            trial = (
                {TRIAL.argument: trial_key.get(TRIAL.name)} if trial_key != self._trial_key else {}
            )
            knobs = self._knobs(values | trial)
        except ValueError as why:
            raise Rejected(f"the live profile {self._path} {str(why).rstrip('.')}.") from None
        changed = {name: getattr(knobs, name) for name in (*self._at_start, "long_prompt_tokens")}
        vars(self._scheduler.scheduler_config).update(changed | trial)
        self._scheduler.max_num_scheduled_tokens = min(limits[BUDGET], self._largest_step)
        self.limits, self._trial_key, self._is_draining = limits, trial_key, True
        self.drain()

    def drain(self) -> None:
        """Before each step. A lower sequence count preempts nobody: it falls as requests end."""
        if self._is_draining:
            wanted = min(self.limits[SEQUENCES], self._most_running)
            running = len(self._scheduler.running)
            limit_sequences(self._scheduler, max(wanted, running))
            self._is_draining = running > wanted

    def _limits(self, values: dict[str, Any]) -> dict[str, int]:
        for name, value in self._fixed.items():
            if name == "tenant_header" and values.get(name) is None and _leaves_adaptive(values):
                continue  # It may be given up with the policy, so that stock stays within reach.
            if values.pop(name, value) != value:
                raise ValueError(f"changes {name} from {value or 'unset'}, which needs a restart")
        given = {name: values.pop(name) for name in self._most if name in values}
        for name, value in given.items():
            if value > (most := self._most[name] or value):  # Without graphs, any size will do.
                raise ValueError(f"raises {name} above {most}, which needs a restart")
        scheduler = self._scheduler
        budget, sequences = (given.get(name, self._most[name]) for name in (BUDGET, SEQUENCES))
        if budget < self._most[BUDGET]:
            if SEQUENCES not in given:  # As at start-up, the count falls to what the budget holds.
                fits = (budget - _chunk_alignment(scheduler)) // (1 + scheduler.num_spec_tokens)
                sequences = max(1, min(sequences, fits))
            if budget < (least := _least_budget(scheduler, sequences)):
                least = min(least, self._most[BUDGET])
                raise ValueError(f"sets {BUDGET} below {least}, the least that works here")
        return {BUDGET: budget, SEQUENCES: sequences}

    def _knobs(self, values: dict[str, Any]) -> Any:
        """Most start-up knobs of the policy that the file does not choose are dropped."""
        merged = dict(self._at_start)
        policy, slots = policy_of(values), values.get("max_num_partial_prefills")
        chooses = policy == "adaptive" or _leaves_adaptive(values)
        if policy == "adaptive":
            merged |= off_values("slots") | {THRESHOLD: 0, "prefill_policy": policy}
        elif chooses:
            # Kept, so that they are refused as at start-up: clients have been promised them.
            promised = {name: merged[name] for name in CLIENTS_RELY_ON}
            merged |= off_values("adaptive") | promised
        if chooses:  # The user's own choice is refused, where a profile's would give way.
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


def _leaves_adaptive(values: dict[str, Any]) -> bool:
    names_a_policy = values.get("max_num_partial_prefills") or "prefill_policy" in values
    return bool(names_a_policy) and policy_of(values) != "adaptive"


def _check_whole(content: bytes) -> None:
    if not content.rstrip(b"\0").endswith((b"\n", b"\r")):
        raise ValueError("is empty or does not end with a line break, so it may be half-written")


def _least_budget(scheduler: Scheduler, sequences: int) -> int:
    """Every sequence's decode must fit in a step, and so must whatever cannot be split."""
    knobs = scheduler.scheduler_config
    if knobs.disable_chunked_mm_input or not knobs.enable_chunked_prefill:
        return int(knobs.max_num_batched_tokens)
    block: int = scheduler.cache_config.block_size * scheduler.need_mamba_block_aligned_split
    return max(block, sequences * (1 + scheduler.num_spec_tokens) + _chunk_alignment(scheduler))


def _chunk_alignment(scheduler: Scheduler) -> int:
    alignment: int = getattr(scheduler, "prefill_chunk_alignment", 1)
    return alignment if alignment > 1 else 0
