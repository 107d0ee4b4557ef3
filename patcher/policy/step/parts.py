"""What outlives a step, and what admission asks of a policy."""

from dataclasses import dataclass

from ..vllm_view.chunk import Alignment, Chunk
from ..vllm_view.prefix import PrefixCache
from ..vllm_view.release import Release, Request, Scheduler
from .batch import PrefillBatch
from .waiting import Waiting


class AdmissionRules:
    # The time, as of the hook that is running.
    now = 0.0
    # Whether prompts that fit in the KV cache may pass one that does not.
    lets_smaller_pass = False

    def steps_to_finish(self, chunk: Chunk, budget: int) -> float:
        """How many steps the rest of a prompt will take, with that many tokens to a step."""
        return chunk.left / max(1, budget)

    def blocks_to_leave(self, request: Request, batch: PrefillBatch) -> float:
        """How many KV blocks must still be free once the request is admitted."""
        return 0.0


@dataclass(frozen=True)
class Parts:
    scheduler: Scheduler
    release: Release
    alignment: Alignment
    cache: PrefixCache
    waiting: Waiting
    rules: AdmissionRules
