"""Holds cold prompts back, so that the sessions that are in the cache stay there.

A finished request's blocks count as spoken for until its next turn arrives, or for as long as
that pays, going by the pauses seen. Turns are recognised by their block hashes alone.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from ..vllm_view.release import Request
from ..vllm_view.state import attempt_of

# Prompts are compared by a block hash this many tokens apart. Each covers all that is before it.
_MARK_TOKENS = 256
# Holding back a prompt with fewer uncached tokens would protect next to nothing.
_SMALL = 2500
_MOST_REMEMBERED = 4096
# What is learned of pauses, and of whether requests come back, is from about this many.
_RECENT = 256
_LONGEST_PAUSE_S = 120.0
# Choosing the hold reads every pause, so it waits until this share of them is new.
_NEW_ENOUGH = 1 / 16
# Keeping a session's room on the device for one usual pause costs this share of what its return
# saves. Room is cheaper by as much as the host tier adds to it.
_PRICE_OF_ROOM = 0.3
# The longest pause seen is not the longest that will be.
_BEYOND_THE_LAST = 1.25
# A turn is warm if this much of the one before it is still cached.
_WARM = 0.9
# Cold prompts leave a lone session this share of its size to grow into. Many sessions grow and
# end by turns, so together they are left less, by the root of their number.
_FOR_GROWTH = 0.6
# Each time that a recurrent state is lost while spoken for, they get this much less of the room.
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


class Sessions:
    def __init__(
        self, device_tokens: int, host_tokens: int, hash_size: int, state_tokens: int
    ) -> None:
        """`state_tokens` is the room that a request's recurrent states take."""
        # The host tier holds a copy of what the device does, so the two do not add up.
        self._capacity = max(device_tokens, host_tokens)
        self._price = _PRICE_OF_ROOM * device_tokens / self._capacity
        self._small = min(_SMALL, self._capacity // 20)
        self._stride = max(1, _MARK_TOKENS // hash_size)
        self._mark_tokens = self._stride * hash_size
        self._state_tokens = state_tokens
        self._unfinished: dict[str, _Turn] = {}
        self._by_mark: OrderedDict[bytes, _Turn] = OrderedDict()
        self._spoken_for: OrderedDict[_Turn, None] = OrderedDict()
        # The room of all turns, and how many have some.
        self._taken = self._with_room = 0
        self._pauses: deque[float] = deque(maxlen=_RECENT)
        self._new_pauses = 0
        self.hold_s = 0.0
        self._share = 1.0
        self._finished = self._returned = 0.0

    def note_arrival(self, request: Request, now: float) -> bool:
        """Whether it should be held back. It takes no room until `admit`."""
        previous = self._take_previous_turn(request, now)
        self._give_up_waiting(now)
        shared = previous.shared_tokens if previous else None
        self._unfinished[request.request_id] = _Turn(request, request.num_prompt_tokens, shared)
        is_cold = self._is_cold(request, previous)
        if self._state_tokens and previous and now - previous.finished_at <= self.hold_s:
            self._learn_share(is_cold)
        return self._are_returning and (is_cold or bool(previous and self._must_leave(request)))

    def has_room_for(self, request: Request, is_busy: bool, now: float) -> bool:
        """Whether a prompt that has yet to arrive would start without being held."""
        previous = self._by_mark.get(self._last_mark(request))
        own = request.num_tokens - attempt_of(request).hit.cached + self._state_tokens
        return not self._is_cold(request, previous) or own <= self.spare_room(is_busy, now)

    def spare_room(self, is_busy: bool, now: float) -> float:
        """The tokens that cold prompts may take. `is_busy` means that other prompts are waiting."""
        self._give_up_waiting(now)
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
        """Sessions grow. One must then leave, or each would evict the next one due.

        It is one of the larger, so that few have to.
        """
        own = self.room_needed(request)
        is_large = own > self._small and own * self._with_room >= self._taken
        return is_large and self._taken + own > self._capacity

    def _learn_share(self, was_lost: bool) -> None:
        """A state ages in the cache while its request decodes, so counting room cannot keep it."""
        if was_lost:
            self._share = max(_LEAST_SHARE, _AFTER_A_LOSS * self._share)
        else:
            self._share += (1 - self._share) / _RECENT

    def _give_up_waiting(self, now: float) -> None:
        while self._spoken_for:
            oldest = next(iter(self._spoken_for))
            if now - oldest.finished_at <= self.hold_s:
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
        self._spoken_for[turn] = None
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
            self._learn_hold(pause_s)
        return turn

    def _learn_hold(self, pause_s: float) -> None:
        self._returned += 1
        self._pauses.append(pause_s)
        self._new_pauses += 1
        if self._new_pauses >= _NEW_ENOUGH * len(self._pauses):
            self._new_pauses = 0
            share_returning = min(1, self._returned / self._finished)
            self.hold_s = _worth_waiting_s(self._pauses, share_returning, self._price)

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
        self._spoken_for.pop(turn, None)
        self._resize(turn, 0)


def _worth_waiting_s(pauses: Iterable[float], share_returning: float, price: float) -> float:
    """The hold that catches the most returns, less the price of the room that it keeps empty."""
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
