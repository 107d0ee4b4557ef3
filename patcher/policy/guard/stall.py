"""Tells when the steps have been empty for so long that stock should be given one to try."""

from ..vllm_view.release import Scheduler

# Both must pass: one slow step leaves a few empty ones behind it, and an idle engine takes none.
_STEPS, _SECONDS = 64, 5.0


class Stalled(RuntimeError):
    pass


class StallWatch:
    def __init__(self, scheduler: Scheduler) -> None:
        self.empty_steps = 0
        self._scheduler = scheduler
        self._since = 0.0
        self._conditions: object = None

    def is_due(self, now: float) -> bool:
        """Called after each empty step."""
        if not self.empty_steps:
            self._since = now
        self.empty_steps += 1
        if self.empty_steps < _STEPS or now - self._since < _SECONDS:
            return False
        self.empty_steps, self._conditions = 0, self._read_conditions()
        return True

    def is_unchanged(self) -> bool:
        """Stock's step proves nothing if room has come free since the policy's."""
        return self._conditions == self._read_conditions()

    def _read_conditions(self) -> object:
        scheduler = self._scheduler
        return scheduler.kv_cache_manager.block_pool.get_num_free_blocks(), scheduler._pause_state
