"""Data-parallel ranks of an MoE model, as `DPEngineCoreProc.run_busy_loop` drives them.

In each round every rank launches a step, a dummy one if it has nothing to run, and collects its
oldest. Then the ranks compare notes. A step lasts as long as its slowest rank's.
"""

import sys
from collections import deque
from types import SimpleNamespace
from typing import Any

from patcher.lab.engine.core import Batch, Engine
from patcher.lab.sim.server import Server

# No real step is shorter, so it can stand in every round.
_DUMMY = Batch(None, {"": 1}, [0], [False], total=1)
# Where `dp_sync_interval` is not yet a setting.
_FIXED_SYNC_INTERVAL = 32
_HOLD_MODULE = "vllm.v1.core.sched.dp_prefill_hold"


class LockStepServer(Server):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        config = self.engines[0].scheduler.vllm_config
        self._prefill_interval: int = config.scheduler_config.prefill_schedule_interval
        self._sync_interval: int | None = getattr(config.parallel_config, "dp_sync_interval", None)
        self._time = SimpleNamespace(monotonic=lambda: self._clock.now)
        # The ranks that scheduled each step in flight, and the rounds since all were last idle.
        self._in_flight: deque[list[Engine]] = deque()
        self._rounds = 0
        self._has_run_tokens = False
        self._turns = deque(self.engines)

    def _launch(self) -> None:
        self._take_arrivals()
        throttled = self._rounds % self._prefill_interval != 0
        batches = {e: e.schedule(throttled) for e in self.engines if e.scheduler.has_requests()}
        self._has_run_tokens = any(batch.tokens for batch in batches.values())
        self._start_step(batches, _DUMMY)
        self._in_flight.append(list(batches))
        if len(self._in_flight) >= self.engines[0].max_in_flight:
            self._collecting, self.due_s = True, self._clock.output_due
        else:
            self._end_round()

    def _collect(self) -> None:
        self._end_step(self._in_flight.popleft())
        self._end_round()

    def _end_round(self) -> None:
        self._rounds += 1
        if self._have_met() and not self._live:
            self._rounds = 0
            self._rest()
        elif self._live and not self._has_run_tokens:
            self._poll_later()
        else:
            self.due_s = self._clock.now

    def _have_met(self) -> bool:
        """Only when they meet do the ranks learn that all are idle, and end their dummy steps."""
        schedulers = [engine.scheduler for engine in self.engines]
        if hold := sys.modules.get(_HOLD_MODULE):
            vars(hold)["time"] = self._time
        if hasattr(schedulers[0], "collect_dp_state"):
            states = [scheduler.collect_dp_state() for scheduler in schedulers]
            if len({None if state is None else len(state) for state in states}) > 1:
                raise RuntimeError("the ranks share states of different sizes, and would hang")
            if states[0] is not None:
                rows = [list(map(float, state)) for state in states]
                for scheduler in schedulers:
                    scheduler.update_dp_state(rows, all_idle=not self._live)
                return True
        if self._sync_interval is None:
            return self._rounds % _FIXED_SYNC_INTERVAL == 0
        return self._rounds == 1 or self._rounds % self._sync_interval == 0

    def _choose_engine(self) -> Engine:
        """As the newest front end does: the least loaded, and in turn among equals."""

        def load(engine: Engine) -> float:
            running, waiting = engine.scheduler.get_request_counts()
            pressure = 6 * max(0.0, engine.scheduler.kv_cache_manager.usage - 0.5)
            return float(running + waiting * (1 + pressure))

        chosen = min(self._turns, key=load)
        self._turns.rotate(-1)
        return chosen
