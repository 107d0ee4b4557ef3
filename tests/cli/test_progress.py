import sys
import threading

import pytest

from patcher.cli import progress


def test_a_log_gets_lines_even_while_nothing_advances(monkeypatch):
    lines, seen = [], threading.Semaphore(0)

    class Log:
        def isatty(self):
            return False

        def write(self, text):
            if text.startswith("3 "):
                lines.append(text)
                seen.release()

    monkeypatch.setattr(progress, "LINE_EVERY_S", 0.01)
    monkeypatch.setattr(sys, "stderr", Log())
    with progress.progress_bar(1200, "requests") as advance:
        advance(3)
        assert seen.acquire(timeout=60) and seen.acquire(timeout=60)
    assert lines[1].startswith("3 of 1,200 requests in ")


def test_several_passes_count_each_request_once(capsys):
    with pytest.raises(KeyboardInterrupt), progress.progress_bar(400, "requests", 3) as advance:
        advance(400)
        advance(200)
        raise KeyboardInterrupt
    assert "after 200 of 400 requests" in capsys.readouterr().err


def test_ctrl_c_with_no_result_says_so(capsys):
    with pytest.raises(KeyboardInterrupt), progress.progress_bar(0, "simulations") as advance:
        advance(2)
        raise KeyboardInterrupt
    assert "Interrupted after 2 simulations" in capsys.readouterr().err
