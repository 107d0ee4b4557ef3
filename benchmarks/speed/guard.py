"""The guard's share of the time in `schedule()`, by sampling which code is running."""

import gc
import signal
import sys
from collections import Counter
from types import FrameType

from benchmarks.quality.policies.settings import policy
from benchmarks.speed.scheduler import QUEUES, WARM_UP_STEPS, Load
from patcher.lab.engine.activate import activate
from patcher.lab.engine.trees import patched_tree
from patcher.lab.engine.wheels import stock_tree
from patcher.lab.report.text import format_table

SAMPLES, INTERVAL_S = 10_000, 0.0002
GUARD = "/_prefill/guard/"


def guards_share(load: Load, waiting: int) -> float:
    counts: Counter[bool] = Counter()

    def sample(_: int, frame: FrameType | None) -> None:
        is_guard = bool(frame and GUARD in frame.f_code.co_filename)
        while frame and not frame.f_code.co_qualname.startswith("schedule.<locals>"):
            frame = frame.f_back
        counts[is_guard] += frame is not None

    load.run(WARM_UP_STEPS, waiting)
    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, INTERVAL_S, INTERVAL_S)
    while counts.total() < SAMPLES:
        load.step(waiting)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return counts[True] / counts.total()


def main(version: str) -> None:
    activate(patched_tree(stock_tree(version)))
    gc.disable()
    rows = [
        [profile, kind, f"{guards_share(Load(queue, dict(policy(profile).arguments)), 100):.1%}"]
        for profile in ("mixed", "adaptive")
        for kind, queue in QUEUES.items()
    ]
    print(format_table(["Profile", "Queue", "The guard's share"], rows, left=2))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "0.36.0")
