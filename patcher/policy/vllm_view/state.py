"""What the policy knows of a request. Each part is written by the one module that it names."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .release import Request

# A request's position in the policy's order. Lower goes first, and no two are equal.
Key = tuple[Any, ...]
# Under `adaptive`, the first part of a key: whether it is flex work, its priority, and its tenant.
Rank = tuple[Any, ...]


@dataclass(slots=True)
class Hit:
    """Owned by `prefix`."""

    # Tokens expected from the cache or the host tier, until vLLM's own look-up corrects it.
    cached: int = 0
    # What the last look-up found on the device, and the request's length then. That grows when
    # a preempted request's last output lands.
    looked_up: int = -1
    of_tokens: int = 0
    # What a KV connector was found to have, as the end of that prefix. None until it is asked.
    stored: int | None = None
    # Where a chunk must end for a waiting request to be able to read this prefix.
    checkpoint: int = 0
    # The best key among those waiting for this prompt's prefix, and where that prefix ends.
    awaited_by: Key = ()
    awaited_until: int = 0


@dataclass(slots=True)
class Retry:
    """Owned by `step`: what vLLM's answers to earlier offers have taught."""

    # Blocks that vLLM turned out to need beyond the policy's own count.
    extra_blocks: int = 0
    # Budget set aside for a request that vLLM declines is wasted, so retries back off.
    backoff_steps: int = 0
    not_before_step: int = 0


@dataclass(slots=True)
class Rotation:
    """Owned by `slots`, which hands whole blocks and images to its prompts in rotation."""

    number: int = 0
    missed: bool = False


@dataclass(slots=True)
class Attempt:
    """From joining the queue to the end of the prefill. A preemption starts a new one."""

    # Position in first-come order, from `queue`. A preempted request gets one before all others.
    place: int = 0
    hit: Hit = field(default_factory=Hit)
    # Owned by `admission`: what it needed when it had a free sequence, and found no KV room.
    lacked_blocks: int = 0
    # Owned by `preemption`: the next try to make room for it takes at least so many requests.
    fewest_victims: int = 1
    retry: Retry = field(default_factory=Retry)
    rotation: Rotation = field(default_factory=Rotation)


@dataclass(slots=True)
class Wait:
    """Owned by `adaptive`. A preemption does not make a prompt young again."""

    since: float = 0.0
    # Where its work began, and how many tokens that was.
    came_with: tuple[int, int] = (0, 1)
    # As multiples of its own work, so that they are right at any price: the work that was queued in
    # prompts up to about twice its size, and the largest recent backlog.
    behind: float = 0.0
    peak: float = 0.0
    # See `adaptive.order`, and the price by which they were set.
    price: Any = None
    start: float = 0.0
    deadline: float = math.inf


class Asked(NamedTuple):
    """What the client asked for: see `targets`."""

    flex: bool = False
    ttft_ms: float | None = None
    itl_ms: float | None = None


@dataclass(slots=True)
class RequestState:
    # Set once for each prompt.
    arrived: float = 0.0
    asked: Asked | None = None
    # The prompt's length when it was queued. A streamed turn makes it longer.
    prompt_tokens: int | None = None
    # Owned by `sessions`: a cold prompt that waits for room beside the cached sessions.
    is_held: bool = False
    rank: Rank = ()  # Owned by `adaptive`. Empty until it is asked for.
    # Owned by `tenants`.
    account: Any = None
    attempt: Attempt = field(default_factory=Attempt)
    wait: Wait = field(default_factory=Wait)


def state_of(request: Request) -> RequestState:
    """Kept on the request, so that no abort can leak it."""
    try:
        state: RequestState = request.prefill_state
    except AttributeError:
        state = request.prefill_state = RequestState()
    return state


def attempt_of(request: Request) -> Attempt:
    return state_of(request).attempt


def stretch_left(request: Request) -> tuple[int, int]:
    """Where a request's work starts, after its cache hit, and how many tokens it is."""
    start = request.num_computed_tokens or state_of(request).attempt.hit.cached
    return start, max(1, request.num_tokens - start)


def is_new_prompt(request: Request) -> bool:
    """Whether the policy has yet to see it. Each turn of a streaming session counts as one."""
    return state_of(request).prompt_tokens != request.num_prompt_tokens
