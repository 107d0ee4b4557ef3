"""Alternates between stock and the policy, in pairs of blocks whose order is drawn by lot.

Blocks lie on a grid of the wall clock, and the lot is a hash of a pair's place on it. So engines
that use one length switch together. Lengths are powers of two, which makes their grids nest.
"""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass, field

from ..config import Config
from ..log import logger
from ..recorder.hooks import Recorder
from ..recorder.layout import (
    FEWEST_BLOCKS,
    REQUEST_TIMES_IN_A_BLOCK,
    SHORTEST_BLOCK_S,
    counted_part,
)

# A block lasts at least this many mean gaps between arrivals, so that it has requests to count.
_ARRIVALS = 16
# A longer gap is an idle stretch, which says nothing of the traffic's rate.
_IDLE_S = 60


@dataclass
class _Block:
    start: int
    seconds: int
    has_traffic: bool = False
    gaps: Counter[int] = field(default_factory=Counter)

    @property
    def pair(self) -> tuple[int, int]:
        return self.seconds, self.start // (2 * self.seconds)

    @property
    def is_stock(self) -> bool:
        lot = hashlib.blake2s(repr(self.pair).encode()).digest()[0]
        return (lot + self.start // self.seconds) % 2 == 0

    def counts(self, now: float) -> bool:
        first, last = counted_part(self.start, self.seconds)
        return first <= now < last


class Trial:
    """Until it knows how long requests take, and the next pair begins, the policy runs."""

    def __init__(self, config: Config, recorder: Recorder) -> None:
        self.config = config
        self.is_stock = self.is_complete = False
        self._recorder, self._peers = recorder, recorder.writer.peers
        self._peers.wish = 0
        self._block: _Block | None = None
        self._done_s = 0
        self._now = self._last_arrival = 0.0
        self._arrivals = 0
        self._request_seconds = self._traffic_seconds = 0.0
        logger.info(
            "vllm-prefill: trial: stock and %s will alternate for %g minutes of traffic.",
            config.policy,
            config.trial_minutes,
        )

    def arrived(self) -> None:
        """Follows `advance`."""
        now = self._now
        if self._arrivals:
            self._traffic_seconds += min(abs(now - self._last_arrival), _IDLE_S)
        else:
            self._note("started")
        self._arrivals, self._last_arrival = self._arrivals + 1, now
        if block := self._block:
            block.has_traffic |= block.counts(now)
        elif self._arrivals >= _ARRIVALS:
            self._make_wish()

    def advance(self, now: float, requests: int) -> None:
        """`now` is the wall clock's, and `requests` were in the scheduler since the last call."""
        before, self._now = self._now, now
        if not self._arrivals:
            return
        self._request_seconds += requests * max(0.0, now - before)
        block = self._block
        seconds = block.seconds if block else 0
        wanted = max(self._peers.wish or 0, self._peers.longest) or seconds
        if wanted != seconds and before // (pair_s := 2 * max(wanted, seconds)) != now // pair_s:
            seconds = wanted
        if seconds and not (block and block.start <= now < block.start + block.seconds):
            block = self._begin(_Block(int(now // seconds) * seconds, seconds))
        self._recorder.gaps = block.gaps if block and block.counts(now) else None

    def end(self, why: str, now: float) -> None:
        self._now = now
        self._record_block()
        self._peers.wish = self._recorder.gaps = None
        self._note(why)
        logger.info(
            "vllm-prefill: trial: ended, as %s. For the verdict, run `vllm-prefill compare` "
            "on the RECORD_TRACE folder.",
            why,
        )

    def take_metrics(self) -> dict[str, float]:
        return {
            "trial_progress": min(1.0, self._done_s / 60 / self.config.trial_minutes),
            "trial_block_seconds": self._block.seconds if self._block else 0,
        }

    def _begin(self, block: _Block) -> _Block | None:
        last = self._block
        self._record_block()
        if last and last.pair != block.pair and self._done_s >= 60 * self.config.trial_minutes:
            self.is_complete = True
            return None
        self._block, self.is_stock = block, block.is_stock
        # It takes effect a block later at the soonest, when the other engines have heard of it.
        self._make_wish()
        logger.info(
            "vllm-prefill: trial: %s for %d s; %.1f of %g minutes are done.",
            "stock" if self.is_stock else self.config.policy,
            block.seconds,
            self._done_s / 60,
            self.config.trial_minutes,
        )
        return block

    def _make_wish(self) -> None:
        """By Little's law, which counts the requests that have not ended too."""
        total_s = max(
            REQUEST_TIMES_IN_A_BLOCK * self._request_seconds, _ARRIVALS * self._traffic_seconds
        )
        enough = math.ceil(math.log2(max(1.0, total_s / self._arrivals)))
        most = math.floor(math.log2(max(1.0, 60 * self.config.trial_minutes / FEWEST_BLOCKS)))
        self._peers.wish = max(SHORTEST_BLOCK_S, 2 ** min(enough, most))

    def _record_block(self) -> None:
        block, self._block = self._block, None
        if block and self._now >= block.start + block.seconds:
            self._done_s += block.seconds * block.has_traffic
            record = {"stock": block.is_stock, "at": block.start, "seconds": block.seconds}
            self._recorder.note(record | {"gaps": list(block.gaps.items())})

    def _note(self, event: str) -> None:
        minutes = self.config.trial_minutes
        self._recorder.note({"trial": event, "at": int(self._now), "minutes": minutes})
