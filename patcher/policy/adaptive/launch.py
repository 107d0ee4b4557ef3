"""Learns the launch time: the least that a step takes if it is too large for every CUDA graph.

The host launches such a step kernel by kernel. vLLM's config says where that begins, so only the
time is unknown. A few steps just beyond the largest graph measure it, as the device has the least
to do in those.
"""

from statistics import median

# The median of so many steps ignores two that compile kernels.
_STEPS_TO_MEASURE = 5
# The host's speed changes with its load, and a policy that stays inside graphs would never see
# that. So the time is measured again, ever more seldom. These count steps with a prefill.
_FIRST_GAP, _GAP_GROWTH, _LONGEST_GAP = 256, 8, 8192


class LaunchTime:
    def __init__(self) -> None:
        self.measured_s = 0.0
        self._samples: list[float] = []
        self._steps_until_due, self._gap = 0, _FIRST_GAP

    @property
    def is_due(self) -> bool:
        """Whether the next steps beyond the largest graph are to measure it."""
        return self._steps_until_due <= 0

    @property
    def seconds(self) -> float:
        """For planning. 0 while it is due, so that a size which it ruled out is tried again."""
        return 0.0 if self.is_due else self.measured_s

    def count_step(self) -> None:
        self._steps_until_due -= 1

    def measure(self, seconds: float) -> None:
        self._samples.append(seconds)
        if len(self._samples) == _STEPS_TO_MEASURE:
            self.measured_s, self._samples = median(self._samples), []
            self._steps_until_due = self._gap
            self._gap = min(_GAP_GROWTH * self._gap, _LONGEST_GAP)
