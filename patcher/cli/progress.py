"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from patcher.extras import needs_analysis_extra

LINE_EVERY_S = 15.0


@contextmanager
def progress_bar(total: int, unit: str, passes: int = 1) -> Iterator[Callable[[int], object]]:
    """Yields what advances it. A total of 0 is unknown.

    With several passes over the same things, it shows the mean of how far they have come.
    """
    with needs_analysis_extra("showing progress"):
        from tqdm import tqdm
    done, start, ended = 0, time.monotonic(), threading.Event()

    def advance(count: int) -> None:
        nonlocal done
        done += count
        bar.update(done // passes - bar.n)

    def so_far() -> str:
        of = f" of {total:,}" if total else ""
        return f"{done // passes:,}{of} {unit} in {time.monotonic() - start:.0f} s"

    def log() -> None:
        while not ended.wait(LINE_EVERY_S):
            print(f"{so_far()}, still working", file=sys.stderr)

    try:
        with tqdm(total=total, unit=f" {unit}", disable=None, leave=False) as bar:
            if bar.disable:
                threading.Thread(target=log, daemon=True).start()
            yield advance
    except KeyboardInterrupt:
        print(f"Interrupted after {so_far()}, with no result yet.", file=sys.stderr)
        raise
    finally:
        ended.set()


@contextmanager
def search_progress() -> Iterator[Callable[[], object]]:
    """For a search that keeps its best so far when it is stopped."""
    # `docker stop` acts as Ctrl-C, even in a background job, which starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with progress_bar(0, "simulations") as advance:
        yield lambda: advance(1)
