import argparse
import json

import pytest

from patcher.cli.target_arguments import add_target_arguments, targets_from_arguments
from patcher.errors import UserError
from patcher.lab.results import RequestResult, Targets
from patcher.lab.results.summarise import summarise
from patcher.lab.results.targets import WORKLOAD_TARGETS


def result(arrival_s, token_times, prompt_tokens=100, **fields):
    record = RequestResult("id", arrival_s, prompt_tokens, **fields)
    for time in token_times:
        record.add_tokens(time)
    return record


def test_a_run_worked_out_by_hand():
    results = [
        result(1, [1.1, 1.11, 1.14], 2048, cached_tokens=1024, preemptions=0),
        result(2, [2.9, 3], 2049, cached_tokens=0, preemptions=2),
        result(2, [2.001, 2.002], error="stream broke"),
        result(2, []),
    ]
    summary = summarise(results, "modelled", Targets(ttft_ms=1000, tpot_ms=20))
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert (summary["format"], summary["times"], summary["failed"]) == (1, "modelled", 2)
    assert summary["errors"] == {"stream broke": 1, "no output": 1}
    assert summary["all"]["ttft_ms"] == {
        "mean": 500,
        "p50": 500,
        "p90": 820,
        "p95": 860,
        "p99": 892,
        "max": 900,
    }
    assert summary["all"]["itl_ms"]["p50"] == 30
    assert summary["short"]["itl_ms"]["mean"] == 20
    assert (summary["short"]["tpot_ms"]["max"], summary["long"]["tpot_ms"]["max"]) == (20, 100)
    assert summary["total_time_s"] == 2
    assert summary["throughput"] == {
        "requests_per_s": 1,
        "prompt_tokens_per_s": 2048.5,
        "output_tokens_per_s": 2.5,
    }
    assert (summary["cache_hit_share"], summary["preemptions"]) == (1024 / 4097, 2)
    assert (summary["inside_targets"], summary["short"]["inside_targets"]) == (1 / 4, 1 / 3)
    assert summary["score"] == pytest.approx((0.9**2 / 2 + 0.1**2 / 2) / 4)


@pytest.mark.parametrize("results", [[], [result(0, [], error="refused")]])
def test_what_is_unknown_is_none(results):
    summary = summarise(results, "measured")
    unknown = ["throughput", "cache_hit_share", "preemptions", "inside_targets", "score"]
    assert [summary[key] for key in unknown] == [None] * 5
    assert summary["all"]["ttft_ms"] is None


@pytest.mark.parametrize(
    ("token_times", "score"),
    [([0.05, 0.06], 1), ([0.8, 0.8325], 0.25), ([2, 2.02], 0.5), ([1.5, 1.545], 0), ([0.1], 1)],
)
def test_graded_score(token_times, score):
    assert WORKLOAD_TARGETS["trace-round1"].score(result(0, token_times)) == pytest.approx(score)


def test_the_time_alone_widens_the_limit():
    targets = Targets(ttft_ms=1000, alone_multiple=3)
    assert targets.is_met(result(0, [2.5], alone_s=0.5))
    assert not targets.is_met(result(0, [2.51], alone_s=0.5))
    with pytest.raises(UserError, match="time alone"):
        targets.is_met(result(0, [1]))


def test_a_request_cut_off_by_the_end_of_the_run_counts():
    results = [
        result(0, [0.1, 0.11]),
        result(1, [], cut_off_s=10),
        result(9, [9.98, 9.99], cut_off_s=10),
        result(2, [2.1, 2.11], cut_off_s=10),  # It stalled after two tokens.
    ]
    summary = summarise(results, "modelled", Targets(ttft_ms=20_000, tpot_ms=20))
    assert (summary["failed"], summary["unfinished"], summary["total_time_s"]) == (0, 3, 10)
    assert (summary["inside_targets"], summary["all"]["ttft_ms"]["max"]) == (0.5, 9000)
    assert summary["throughput"]["requests_per_s"] == summary["good_requests_per_s"] == 0.1


def test_classes_are_judged_apart_and_by_their_own_targets():
    results = [
        result(0, [0.5]),
        result(0, [0.5], target_ttft_ms=400),
        result(0, [], refused=True),
        result(0, [2], service_tier="flex"),
    ]
    summary = summarise(results, "modelled", Targets(ttft_ms=1000))
    chat, flex = summary["classes"]["default"], summary["classes"]["flex"]
    assert (chat["inside_targets"], chat["accepted_inside_targets"]) == (1 / 3, 1 / 2)
    assert (flex["inside_targets"], flex["requests_per_s"]) == (None, 0.5)
    assert (summary["inside_targets"], summary["errors"]) == (1 / 3, {"refused": 1})
    assert (summary["refused"], summary["good_requests_per_s"]) == (1, 0.5)
    assert summarise(results[:2], "modelled")["inside_targets"] == 0
    assert summarise(results[:2], "modelled")["classes"] == {}


def test_session_time_is_of_whole_sessions():
    results = [
        result(0, [1], session="a"),
        result(3, [4], session="a"),
        result(1, [2], session="b", session_turns=2),
        result(5, [], session="c", cut_off_s=6),
    ]
    sessions = summarise(results, "modelled")["sessions"]
    assert (sessions["started"], sessions["finished"], sessions["turns_per_s"]) == (3, 1, 0.5)
    assert sessions["time_s"]["max"] == 4


def parsed(*argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("trace")
    add_target_arguments(parser)
    return targets_from_arguments(parser.parse_args(argv))


def test_target_flags():
    assert parsed("mixed") is None
    assert parsed("trace-round1") == Targets(1500, 45, 0, 100, 20)
    assert parsed("trace-round1", "--tpot-ms", "15") == Targets(tpot_ms=15)
    assert parsed("f", "--ttft-ms", "9", "--ttft-alone-multiple", "3") == Targets(9, None, 3)
    with pytest.raises(UserError, match="needs a TTFT limit"):
        parsed("f", "--tpot-ms", "9", "--ttft-alone-multiple", "3")
    with pytest.raises(UserError, match="must be above 9 ms"):
        parsed("f", "--tpot-ms", "9", "--tpot-ideal-ms", "9")
    with pytest.raises(SystemExit):
        parsed("f", "--ttft-ms", "nan")
