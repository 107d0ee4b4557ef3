"""Logs and counts each return to stock."""

import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..log import logger
from ..series import FALLBACKS

# One of vLLM's, which the guard wraps.
Method = Callable[..., Any]

MARK = "vllm-prefill fell back"
# These name code. Any other error's message might quote a request.
_SAFE_TO_QUOTE = (AttributeError, ImportError, NameError, TypeError)


class Faults:
    def __init__(self) -> None:
        # Set by tests and the simulator, where falling back would hide a bug.
        self.is_strict = False
        self.settings = "not known here"
        self._unreported: Counter[str] = Counter()
        self._logged: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._unreported)

    def note(self, cause: str, error: Exception) -> None:
        if self.is_strict:
            raise error
        self._unreported[f"fallbacks/{cause}"] += 1
        if cause not in self._logged:
            self._logged.add(cause)
            logger.error(
                "%s: %s. Please report this. Settings: %s\n"
                "Traceback (most recent call last):\n%s%s%s",
                MARK,
                FALLBACKS[cause],
                self.settings,
                "".join(traceback.format_tb(error.__traceback__)),
                type(error).__name__,
                f": {error}" if isinstance(error, _SAFE_TO_QUOTE) else "",
            )

    def start_afresh(self, settings: str) -> None:
        self.settings = settings
        self._logged.clear()

    def take_metrics(self) -> dict[str, float]:
        # Swapped, as a thread of ours may count meanwhile.
        counts, self._unreported = self._unreported, Counter()
        return dict(counts)
