"""The per-request records and the summary that `simulate` and `replay` share.

Only `summarise` needs numpy, so it is imported from its own module.
"""

from patcher.lab.results.record import RequestResult
from patcher.lab.results.summary import Summary
from patcher.lab.results.targets import Targets

__all__ = ["RequestResult", "Summary", "Targets"]
