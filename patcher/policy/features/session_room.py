"""Counts the KV room that sessions need, so that new ones do not evict those in the cache.

When a turn ends, its room stays reserved until the session's next turn arrives, or for `keep_s`.
Nothing is pinned in vLLM's cache: the room is only counted. A turn is recognised as the next of a
session by its block hashes alone. The constants were chosen on the agents' benchmark.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from ..vllm_view.release import Request
from ..vllm_view.state import attempt_of

# Prompts are compared by marks: block hashes this many tokens apart. Each covers all before it.
_MARK_TOKENS = 256
# Holding back a prompt with fewer uncached tokens would protect next to nothing.
_SMALL = 2500
# Finished turns that are remembered, which bounds the memory.
_MOST_REMEMBERED = 4096
# What is learned of pauses, and of whether requests come back, is from about this many turns.
_RECENT = 256
# A session that comes back later counts as one that did not.
_LONGEST_PAUSE_S = 120.0
# Choosing `keep_s` sorts every pause, so it waits until this share of them is new.
_NEW_ENOUGH = 1 / 16
# Reserving a session's room for one median pause costs this share of what its return saves. With
# a host tier there is more room, and the price falls in proportion.
_PRICE_OF_ROOM = 0.3
# `keep_s` is this multiple of the longest pause that paid, as longer ones will come.
_BEYOND_THE_LAST = 1.25
# A turn is warm if this share of the one before it is still cached.
_WARM = 0.9
# The share of its size that a lone session is left to grow into. Of n sessions some end while
# others grow, so together they are left that share over the root of n.
_FOR_GROWTH = 0.6
# On a hybrid model, each recurrent state that is evicted in spite of a reservation shrinks the
# counted room by this factor, down to this share of the cache.
_AFTER_A_LOSS, _LEAST_SHARE = 0.97, 0.5


@dataclass(slots=True, eq=False)
class _Turn:
    request: Request | None
    prompt_tokens: int
    # Its prefix that others have too, such as a system prompt. Unknown until a first turn runs.
    shared_tokens: int | None
    # The room that is counted as its own.
    tokens: int = 0
    finished_at: float = 0.0


class SessionRoom:
    def __init__(
        self, device_tokens: int, host_tokens: int, hash_size: int, state_tokens: int
    ) -> None:
        """`state_tokens` is the room that a request's recurrent states take."""
        # The host tier has a copy of what is on the device, so the two do not add up.
        self._capacity = max(device_tokens, host_tokens)
        self._price = _PRICE_OF_ROOM * device_tokens / self._capacity
        self._small = min(_SMALL, self._capacity // 20)
        self._stride = max(1, _MARK_TOKENS // hash_size)
        self._mark_tokens = self._stride * hash_size
        self._state_tokens = state_tokens
        self._unfinished: dict[str, _Turn] = {}
        self._by_mark: OrderedDict[bytes, _Turn] = OrderedDict()
        self._reserved: OrderedDict[_Turn, None] = OrderedDict()
        # The room of all turns, and how many have some.
        self._taken = self._with_room = 0
        self._pauses: deque[float] = deque(maxlen=_RECENT)
        self._new_pauses = 0
        self.keep_s = 0.0
        self._share = 1.0
        self._finished = self._returned = 0.0

    def note_arrival(self, request: Request, now: float) -> bool:
        """Whether it should be held back. It takes no room until `admit`."""
        previous = self._take_previous_turn(request, now)
        self._end_old_reservations(now)
        shared = previous.shared_tokens if previous else None
        self._unfinished[request.request_id] = _Turn(request, request.num_prompt_tokens, shared)
        is_cold = self._is_cold(request, previous)
        if self._state_tokens and previous and now - previous.finished_at <= self.keep_s:
            self._learn_share(is_cold)
        return self._are_returning and (is_cold or bool(previous and self._must_leave(request)))

    def has_room_for(self, request: Request, is_busy: bool, now: float) -> bool:
        """Whether a prompt that has yet to arrive would start without being held."""
        previous = self._by_mark.get(self._last_mark(request))
        own = request.num_tokens - attempt_of(request).hit.cached + self._state_tokens
        return not self._is_cold(request, previous) or own <= self.spare_room(is_busy, now)

    def spare_room(self, is_busy: bool, now: float) -> float:
        """The tokens that cold prompts may take. `is_busy` means that other prompts are waiting."""
        self._end_old_reservations(now)
        if not (self._are_returning and self._taken):
            return math.inf
        if is_busy and 2 * self._taken > self._capacity:
            return -math.inf  # one more session would add no turns, and might evict one
        growth = _FOR_GROWTH * self._taken / math.sqrt(self._with_room)
        return self._share * self._capacity - self._taken - growth

    def room_needed(self, request: Request) -> int:
        return self._own_tokens(self._unfinished[request.request_id], request)

    def admit(self, request: Request) -> None:
        self._resize(self._unfinished[request.request_id], self.room_needed(request))

    def note_finished(self, request_ids: Iterable[str], now: float) -> None:
        for request_id in request_ids:
            turn = self._unfinished.get(request_id)
            # A client may have sent the id again.
            if turn and (request := turn.request) and request.is_finished():
                del self._unfinished[request_id]
                turn.request = None
                self._remember(turn, request, now)

    @property
    def _are_returning(self) -> bool:
        """Unless most requests come back, there is nothing to protect."""
        return 2 * self._returned > self._finished

    def _is_cold(self, request: Request, previous: _Turn | None) -> bool:
        cached = attempt_of(request).hit.cached
        expected = previous.prompt_tokens if previous else request.num_tokens
        return cached < _WARM * expected and request.num_tokens - cached > self._small

    def _last_mark(self, request: Request) -> bytes:
        """The last of its marks that an earlier turn is known by, if there is one."""
        marks = request.block_hashes[self._stride - 1 :: self._stride]
        return next(filter(self._by_mark.__contains__, reversed(marks)), b"")

    def _must_leave(self, request: Request) -> bool:
        """Whether to hold a warm turn too, because the sessions have outgrown the cache.

        Otherwise each would evict the next one to return. A large one is chosen, so that few are.
        """
        own = self.room_needed(request)
        is_large = own > self._small and own * self._with_room >= self._taken
        return is_large and self._taken + own > self._capacity

    def _learn_share(self, was_lost: bool) -> None:
        """A prompt's recurrent state can be evicted while it decodes, so leave more room free."""
        if was_lost:
            self._share = max(_LEAST_SHARE, _AFTER_A_LOSS * self._share)
        else:
            self._share += (1 - self._share) / _RECENT

    def _end_old_reservations(self, now: float) -> None:
        while self._reserved:
            oldest = next(iter(self._reserved))
            if now - oldest.finished_at <= self.keep_s:
                break
            self._release(oldest)

    def _remember(self, turn: _Turn, request: Request, now: float) -> None:
        # A prompt is known by one mark near its end. Chat templates rewrite its last few tokens.
        marks = turn.prompt_tokens // self._mark_tokens - (self._stride > 1)
        if marks < 1 or request.num_tokens == turn.prompt_tokens or not request.block_hashes:
            self._resize(turn, 0)
            return
        if turn.shared_tokens is None:
            turn.shared_tokens = 0 if request.num_preemptions else attempt_of(request).hit.cached
        self._resize(turn, self._own_tokens(turn, request))
        turn.finished_at = now
        self._reserved[turn] = None
        mark = request.block_hashes[marks * self._stride - 1]
        if same := self._by_mark.pop(mark, None):
            self._release(same)
        self._by_mark[mark] = turn
        if len(self._by_mark) > _MOST_REMEMBERED:
            self._release(self._by_mark.popitem(last=False)[1])
        keep = 1 - 1 / _RECENT
        self._finished, self._returned = keep * self._finished + 1, keep * self._returned

    def _take_previous_turn(self, request: Request, now: float) -> _Turn | None:
        if not (turn := self._by_mark.pop(self._last_mark(request), None)):
            return None
        self._release(turn)
        if (pause_s := now - turn.finished_at) <= _LONGEST_PAUSE_S:
            self._learn_keep_time(pause_s)
        return turn

    def _learn_keep_time(self, pause_s: float) -> None:
        self._returned += 1
        self._pauses.append(pause_s)
        self._new_pauses += 1
        if self._new_pauses >= _NEW_ENOUGH * len(self._pauses):
            self._new_pauses = 0
            share_returning = min(1, self._returned / self._finished)
            self.keep_s = _best_keep_s(self._pauses, share_returning, self._price)

    def _own_tokens(self, turn: _Turn, request: Request) -> int:
        shared = turn.shared_tokens
        if shared is None:
            shared = attempt_of(request).hit.cached
        return max(0, request.num_tokens - shared) + self._state_tokens

    def _resize(self, turn: _Turn, tokens: int) -> None:
        self._taken += tokens - turn.tokens
        self._with_room += bool(tokens) - bool(turn.tokens)
        turn.tokens = tokens

    def _release(self, turn: _Turn) -> None:
        self._reserved.pop(turn, None)
        self._resize(turn, 0)


def _best_keep_s(pauses: Iterable[float], share_returning: float, price: float) -> float:
    """The time that catches the most returns, less the price of the room kept empty."""
    ordered = sorted(pauses)
    price /= max(ordered[len(ordered) // 2], 1e-3)
    away = len(ordered) / share_returning
    best = best_s = gain = last_s = 0.0
    for pause_s in ordered:
        gain += 1 - price * away * (pause_s - last_s)
        away, last_s = away - 1, pause_s
        if gain > best:
            best, best_s = gain, pause_s
    return _BEYOND_THE_LAST * best_s
