import heapq
import statistics
from itertools import pairwise

from patcher.lab.workload import Request, Sender, Trace, load_trace
from patcher.lab.workload.prefix_tree import PrefixTree


def request(name, arrival_s=0.0, after=(), think_s=0.0):
    session = name[0] if len(name) > 1 else None
    return Request(name, arrival_s, 10, 1, 0, 0, session=session, after=after, think_s=think_s)


def trace_of(*requests):
    return Trace("test", "test", list(requests), PrefixTree())


def sent_at(trace, **seconds):
    """When each request is sent to a server that takes 1 s, or as long as `seconds` says."""
    sender, ends, sent = Sender(trace), [], {}
    while not sender.done:
        if ends and (sender.next_s is None or ends[0][0] <= sender.next_s):
            now_s, name = heapq.heappop(ends)
            sender.ended(name, now_s)
            continue
        for taken in sender.take(sender.next_s):
            sent[taken.id] = taken.arrival_s
            heapq.heappush(ends, (taken.arrival_s + seconds.get(taken.id, 1), taken.id))
    return sent


PLAIN = trace_of(request("a"), request("b", 0.5), request("c", 30))
SESSIONS = trace_of(
    request("a0"),
    request("b0", 4),
    request("a1", 5, ("a0",), 3),
    request("b1", 90, ("b0",), 80),
)


def test_a_plain_trace_is_open_loop():
    assert sent_at(PLAIN, a=100) == {"a": 0, "b": 0.5, "c": 30}
    assert not PLAIN.is_closed_loop


def test_a_concurrency_replaces_the_times_of_a_plain_trace():
    assert sent_at(PLAIN.paced(2), a=100) == {"a": 0, "b": 0, "c": 1}
    assert sent_at(PLAIN.paced(10**12)) == {"a": 0, "b": 0, "c": 0}


def test_a_turn_waits_for_the_one_before_and_its_think_time():
    assert sent_at(SESSIONS, a0=10) == {"a0": 0, "b0": 4, "a1": 13, "b1": 85}


def test_a_session_keeps_its_place_while_it_thinks():
    assert sent_at(SESSIONS.paced(1)) == {"a0": 0, "a1": 4, "b0": 5, "b1": 86}


def test_pauses_are_capped_and_scaled():
    assert sent_at(SESSIONS.paced(max_pause_s=10))["b1"] == 15
    assert sent_at(SESSIONS.scale_time(0.5))["b1"] == 43


def test_nothing_is_sent_after_the_time_limit():
    assert sent_at(SESSIONS.paced(1, time_limit_s=5)) == {"a0": 0, "a1": 4}
    assert sent_at(PLAIN.paced(time_limit_s=5)) == {"a": 0, "b": 0.5}


def test_a_turn_waits_for_the_slowest_of_its_sub_agents():
    branches = request("a1", 1, ("a0",)), request("a2", 1, ("a0",))
    trace = trace_of(request("a0"), *branches, request("a3", 2, ("a1", "a2"), 2))
    assert sent_at(trace, a1=7) == {"a0": 0, "a1": 1, "a2": 1, "a3": 10}


def test_a_turn_whose_predecessor_was_skipped_goes_at_its_own_time():
    assert sent_at(SESSIONS.select(skip=1)) == {"b0": 0, "a1": 1, "b1": 81}


def test_agents_resend_a_growing_history():
    trace = load_trace("agents")
    sessions = {}
    for turn in trace.requests:
        sessions.setdefault(turn.session, []).append(turn)
    added = []
    for turns in sessions.values():
        assert 10 <= len(turns) <= 36
        assert 10_000 <= turns[0].prompt_tokens <= 26_000
        assert trace.prefixes.end[trace.prefixes.path(turns[0].prefix_node)[0]] == 6_000
        for last, turn in pairwise(turns):
            assert turn.after == (last.id,)
            assert trace.prefixes.parent[turn.prefix_node] == last.prefix_node
            added.append(turn.prompt_tokens - last.prompt_tokens - last.output_tokens)
    assert 1_050 < statistics.median(added) < 1_150
    assert 1.9 < statistics.fmean(r.think_s for r in trace.requests if r.after) < 2.1
    assert len(sent_at(trace.paced(32))) == len(trace.requests)
