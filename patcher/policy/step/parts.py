"""What outlives a step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..vllm_view.chunk import Alignment
from ..vllm_view.release import Release, Scheduler
from ..vllm_view.prefix import PrefixCache
from .waiting import Waiting

if TYPE_CHECKING:
    from .planner import Planner


@dataclass(frozen=True)
class Parts:
    scheduler: Scheduler
    release: Release
    alignment: Alignment
    cache: PrefixCache
    waiting: Waiting
    planner: "Planner"
