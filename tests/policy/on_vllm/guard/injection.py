"""Raises an exception at a chosen line of the code that the patch copies into vLLM."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import vllm._prefill

OURS = str(Path(vllm._prefill.__file__).parent)
# Nothing guards the guard. A server polls its live profile on a thread, and the tests by hand.
SPARED_FOLDER, SPARED_CLASS = f"{OURS}/guard/", "LiveFile."


class Injected(Exception):
    pass


@contextmanager
def _tracing(is_wanted, on_line):
    def on_event(frame, event, _):
        if event == "line":
            on_line(frame)
        return on_event

    sys.settrace(lambda frame, *_: on_event if is_wanted(frame.f_code) else None)
    try:
        yield
    finally:
        sys.settrace(None)


@contextmanager
def counting_lines():
    """Yields how often each (code, line) runs."""

    def is_ours(code):
        is_spared = code.co_filename.startswith(SPARED_FOLDER) or SPARED_CLASS in code.co_qualname
        return code.co_filename.startswith(OURS) and not is_spared

    runs = Counter()
    with _tracing(is_ours, lambda frame: runs.update([(frame.f_code, frame.f_lineno)])):
        yield runs


@contextmanager
def raising_at(code, line, skip):
    """Raises once, after the line has run `skip` times. Yields a list that then holds the error."""
    raised = []

    def on_line(frame):
        nonlocal skip
        if frame.f_lineno == line and (skip := skip - 1) < 0:
            raised.append(Injected("a prompt's secret text"))
            raise raised[0]  # which also ends the tracing

    with _tracing(lambda found: found is code, on_line):
        yield raised
