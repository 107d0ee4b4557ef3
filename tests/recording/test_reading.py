import gzip
from dataclasses import replace

import pytest

from patcher.errors import UserError
from patcher.lab.workload import Request, Trace, load_trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.recording import is_recording, read_recording
from tests.recording.samples import row, rows_of, write


def new_tokens(trace):
    """What an endless cache would leave to compute."""
    tree = trace.prefixes
    nodes = {node for request in trace.requests for node in tree.path(request.prefix_node)}
    return sum(tree.end[node] - tree.end[tree.parent[node]] for node in nodes)


def sessions(trace):
    turns = {}
    for at, request in enumerate(trace.requests):
        turns.setdefault(request.session or at, []).append(at)
    return sorted(turns.values())


@pytest.mark.parametrize("cache_hits", [True, False], ids=["hits", "thrash"])
def test_sessions_and_sharing_are_recovered_from_the_prefixes(tmp_path, cache_hits):
    agents = load_trace("agents")
    agents = replace(agents, requests=agents.requests[:600])
    rows = list(rows_of(agents, cache_hits))
    write(tmp_path, rows[::2])
    write(tmp_path, rows[1::2], engine="e1", rank=1)
    trace = read_recording(tmp_path)
    assert [r[1:4] for r in trace.requests] == [r[1:4] for r in agents.requests]
    assert sessions(trace) == sessions(agents)
    assert [r.think_s for r in trace.requests] == pytest.approx(
        [r.think_s for r in agents.requests], abs=1e-5
    )
    assert new_tokens(trace) == pytest.approx(new_tokens(agents), rel=0.01 if cache_hits else 0.03)


def test_a_common_system_prompt_makes_no_session(tmp_path):
    tree = PrefixTree()
    system = tree.extend(ROOT, 2000)
    lengths = [2300 + 37 * n for n in range(50)]
    requests = [
        Request(str(n), n, length, 5, 0, tree.extend(system, length))
        for n, length in enumerate(lengths)
    ]
    chat = Trace("chat", "", requests, tree)
    trace = read_recording(write(tmp_path, rows_of(chat, cache_hits=True)))
    assert {request.session for request in trace.requests} == {None}
    assert new_tokens(trace) == new_tokens(chat)


def test_a_file_cut_anywhere_loads_less_its_last_line(tmp_path):
    write(tmp_path, [row(0)])
    (first,) = tmp_path.iterdir()
    whole = first.read_bytes()
    write(tmp_path, [row(1), row(2)], engine="restarted")
    for size in range(0, len(whole), 7):
        first.write_bytes(whole[:size])
        assert len(read_recording(tmp_path).requests) == 2


def test_a_file_may_be_renamed_or_compressed(tmp_path):
    (file,) = write(tmp_path, [row(0), row(1)]).iterdir()
    packed = file.with_name(file.name + ".gz")
    packed.write_bytes(gzip.compress(file.read_bytes()))
    assert len(read_recording(tmp_path).requests) == 2
    for path in (tmp_path, packed, file.rename(tmp_path / "monday.txt")):
        assert is_recording(path) and len(read_recording(path).requests) == 2


def test_a_refused_request_gets_a_usual_answer(tmp_path):
    refused = row(1, output=0, first_token=None, outcome="refused", max_tokens=4096)
    trace = read_recording(write(tmp_path, [row(0, output=70), refused]))
    assert [request.output_tokens for request in trace.requests] == [70, 70]
    assert "no answer" in trace.notes[0]


@pytest.mark.parametrize(
    ("records", "header", "message"),
    [
        ([row(0)], {"format": 4}, "line 1: this release reads recordings up to format 3, not 4"),
        ([row(0)], {"model": "another"}, "'a model' and 'another'"),
    ],
)
def test_a_bad_recording_is_named(tmp_path, records, header, message):
    write(tmp_path, [row(5)])
    with pytest.raises(UserError, match=message):
        read_recording(write(tmp_path, records, **header))


def test_a_file_that_lost_its_header_takes_its_copys_or_costs_only_itself(tmp_path):
    (file,) = write(tmp_path, [row(0), row(1), row(2)]).iterdir()
    header, *lines = file.read_text().splitlines(keepends=True)
    copy = file.with_name(file.name + ".1")
    copy.write_text(header + lines[0])
    file.write_text("".join(lines[1:]))
    assert len(read_recording(tmp_path).requests) == 3
    copy.unlink()
    with pytest.raises(UserError, match="has lost its first line"):
        read_recording(tmp_path)
    trace = read_recording(write(tmp_path, [row(3)]))
    assert len(trace.requests) == 1 and trace.notes[0].endswith("lines left out: 2")


def test_a_compressed_file_that_was_cut_costs_only_itself(tmp_path):
    (file,) = write(tmp_path, [row(0), row(1)]).iterdir()
    (tmp_path / "recording-0.jsonl.gz").write_bytes(gzip.compress(file.read_bytes())[:-40])
    trace = read_recording(tmp_path)
    assert len(trace.requests) == 2 and "cut short" in trace.notes[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda line: line[:30] + b"\0" * 4096 + line[60:], "line 3: "),
        (lambda line: b"\xff\xfe" + line, "line 3: "),
        (lambda line: line.replace(b'"prompt_tokens":', b'"prompt_tokens":-'), "prompt_tokens"),
        (lambda line: line.replace(b'"blocks":0', b'"blocks":9'), "blocks do not fit"),
    ],
)
def test_a_damaged_line_costs_only_itself(tmp_path, damage, message):
    (file,) = write(tmp_path, [row(0), row(1), row(2)]).iterdir()
    lines = file.read_bytes().splitlines(keepends=True)
    lines[2] = damage(lines[2])
    file.write_bytes(b"".join(lines))
    trace = read_recording(tmp_path)
    assert [request.arrival_s for request in trace.requests] == [0, 2]
    assert message in trace.notes[0] and trace.notes[0].endswith("damaged lines left out: 1")
