import resource
import shutil
import signal
import threading

import pytest

from patcher.lab.workload.recording_files import load_recording
from patcher.policy.recorder import files
from patcher.policy.recorder.writer import MOST_PENDING
from tests.recording.samples import row, writer


def record(each, *arrivals_s):
    for arrival_s in arrivals_s:
        each.put(row(arrival_s))
        each.flush()


def arrivals(folder):
    return [request.arrival / 1e6 for _, request in load_recording(folder).requests]


def test_the_oldest_files_make_room_across_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", 2000)
    monkeypatch.setattr(files, "FOLDER_BYTES", 8000)
    (tmp_path / "notes.txt").write_text("mine")
    for start in (0, 100):
        record(writer(tmp_path), *range(start, start + 100))
    sizes = [file.stat().st_size for file in tmp_path.glob("*.jsonl")]
    assert max(sizes) <= 2000 and 4000 < sum(sizes) <= 8000
    assert arrivals(tmp_path)[-1] == 199 and (tmp_path / "notes.txt").exists()


def test_recording_goes_on_after_the_folder_is_moved(tmp_path):
    each = writer(tmp_path / "trace")
    record(each, 1)
    shutil.move(tmp_path / "trace", tmp_path / "before")
    record(each, 2)
    assert (arrivals(tmp_path / "before"), arrivals(tmp_path / "trace")) == ([1], [2])


def test_a_write_that_finds_no_room_loses_only_its_records(tmp_path):
    each = writer(tmp_path)
    record(each, 1)
    (file,) = tmp_path.iterdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 50, limits[1]))
        record(each, 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        record(each, 3, 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    record(each, 5)
    assert (arrivals(tmp_path), each.lost, len(list(tmp_path.iterdir()))) == ([1, 5], 3, 2)


def test_a_disk_that_hangs_holds_up_nobody(tmp_path, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(files, "_write", lambda *_: (entered.set(), released.wait()))
    each = writer(tmp_path)
    each.put(row(0))
    each.start(pytest.fail)
    assert entered.wait(30)
    for _ in range(MOST_PENDING + 5):
        each.put(row(1))
    assert each.lost == 5
    monkeypatch.undo()
    released.set()
    each.close()


def test_new_knobs_start_a_new_file(tmp_path):
    each = writer(tmp_path)
    each.put(row(1))
    each.change_header(knobs={"max_num_seqs": 4})
    record(each, 2)
    headers = [header for header, _ in load_recording(tmp_path).requests]
    assert [header.knobs["max_num_seqs"] for header in headers] == [256, 4]


def test_a_truncated_file_is_followed_by_one_with_a_header(tmp_path):
    each = writer(tmp_path)
    record(each, 1)
    (file,) = tmp_path.iterdir()
    file.write_text("")
    record(each, 2)
    assert arrivals(tmp_path) == [2]


def test_later_traffic_does_not_push_a_trial_out(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", 2000)
    monkeypatch.setattr(files, "FOLDER_BYTES", 8000)
    each = writer(tmp_path)
    record(each, *range(10))
    each.put({"trial": "started", "at": 10, "minutes": 1})
    record(each, *range(10, 100))
    each.put({"trial": "its time was up", "at": 100, "minutes": 1})
    record(each, *range(100, 300))
    record(writer(tmp_path, engine="restarted"), *range(300, 400))
    kept = set(arrivals(tmp_path))
    assert kept >= {*range(10, 105), 399} and not kept & {*range(10), *range(130, 300)}
    assert len(load_recording(tmp_path).events) == 2
