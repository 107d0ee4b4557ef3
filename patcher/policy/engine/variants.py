"""Adds to `adaptive` what only some servers need, so that the others pay nothing for it."""

from ..adaptive.planner import Adaptive
from ..features.decode_node import OnDecodeNode
from ..features.full import FullAdaptive
from ..features.lock_step import InLockStep
from ..vllm_view.release import Scheduler, takes_remote_prompts
from .support import compares_notes


def adaptive_for(scheduler: Scheduler) -> type[Adaptive]:
    is_needed = {
        InLockStep: compares_notes(scheduler.vllm_config),
        OnDecodeNode: takes_remote_prompts(scheduler),
    }
    extras = [feature for feature, needed in is_needed.items() if needed]
    return type("Adaptive", tuple(extras), {}) if extras else FullAdaptive
