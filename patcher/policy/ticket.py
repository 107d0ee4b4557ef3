"""What the policy remembers about a request, from joining the queue to its first token."""

from dataclasses import dataclass
from typing import Any

# vLLM's own classes, which this package cannot import.
Request = Any
Scheduler = Any

_LONGEST_REST = 8


@dataclass(slots=True)
class Ticket:
    # Position in first-come order; a preempted request gets one before all others.
    place: int = 0
    # For `adaptive`, all in units of work; see `ageing`.
    work: float = 0.0
    arrived_at: float | None = None
    deadline: float | None = None
    overdue: bool = False
    # Tokens expected from the cache: an estimate, until vLLM's own look-up corrects it.
    cached: int = 0
    estimate: int = -1
    long: bool = False
    # Blocks that vLLM turned out to need beyond the policy's own count.
    kv_margin: int = 0
    # Where a chunk must end for a waiting request to be able to read this prefix.
    checkpoint: int = 0
    # The best rank among those waiting for this prompt's prefix, and where that prefix ends.
    lent_rank: tuple[Any, ...] = ()
    lent_until: int = 0
    # Indivisible chunks are dealt in turns, and one who got nothing goes first next time.
    turn: int = 0
    starved: bool = False
    # Budget set aside for a request that vLLM declines is wasted, so retries back off.
    rest: int = 0
    rest_until: int = 0

    def decline(self, step: int) -> None:
        self.rest = min(2 * self.rest or 1, _LONGEST_REST)
        self.rest_until = step + 1 + self.rest


def ticket_of(request: Request) -> Ticket:
    """Kept on the request, so that no abort or preemption can leak it."""
    try:
        ticket: Ticket = request.prefill_ticket
    except AttributeError:
        ticket = request.prefill_ticket = Ticket()
    return ticket
