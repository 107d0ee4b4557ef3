"""What becomes of a request once the policy has refused it."""

import pytest
from vllm._prefill.guard.verdict import on_arrival
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import FinishReason

from patcher.policy.verdict import DECIDED_BY, retry_after_s
from tests.policy.on_vllm.harness import Server, adaptive
from tests.policy.on_vllm.steps.test_blocked import with_remote


@pytest.fixture
def server(mode, monkeypatch):
    """Its policy refuses every request whose name starts with "late"."""
    server = Server(**adaptive(), **mode)
    monkeypatch.setattr(
        type(server.policy),
        "refusal",
        lambda _, request: 2.5 if request.request_id.startswith("late") else None,
    )
    return server


def with_args(**extra_args):
    return {"sampling_params": SamplingParams(max_tokens=1, extra_args=extra_args)}


def test_an_idle_engine_reports_a_refusal_once(server):
    server.submit("late", 100)
    assert server.scheduler.get_request_counts() == (0, 0)
    assert not server.scheduler.requests
    assert server.scheduler.has_requests()
    assert server.schedule().tokens == {}
    (output,) = server.finish_oldest()
    assert (output.request_id, output.new_token_ids) == ("late", [])
    assert (output.finish_reason, retry_after_s(output.stop_reason)) == (FinishReason.ERROR, 2.5)
    assert not server.scheduler.has_requests()
    server.submit("next", 100, output=3)
    server.run()
    assert (server.finished, server.generated["next"]) == (["next"], 3)


def test_the_first_of_an_http_requests_parts_decides_for_all(server):
    parts = {"late": "late", "its sibling": "late", "good": "good", "late sibling": "good"}
    requests = [server.submit(n, 100, **with_args(**{DECIDED_BY: by})) for n, by in parts.items()]
    assert [request.is_finished() for request in requests] == [True, True, False, False]
    verdicts = [on_arrival(server.scheduler, request) for request in requests]
    assert verdicts == ["overloaded:2.5", None, "accepted", None]


def test_the_verdict_names_the_targets_that_were_raised_to_a_floor():
    def verdict(name, **targets):
        request = server.submit(name, 100, **with_args(**targets, **{DECIDED_BY: name}))
        return on_arrival(server.scheduler, request)

    server = Server(**adaptive(), target_ttft_ms=2000, min_target_itl_ms=20.5)
    both = "accepted target_ttft_ms=2000 target_itl_ms=20.5"
    assert verdict("tight", target_ttft_ms=1999, target_itl_ms=5) == both
    assert verdict("at the floors", target_ttft_ms=2000, target_itl_ms=20.5) == "accepted"
    assert verdict("none") == "accepted"


def test_a_prompt_that_another_server_computed_is_never_refused(server):
    remote = with_args(kv_transfer_params={"do_remote_prefill": True})
    assert server.submit("late, with no connector", 100, **remote).is_finished()
    decode_node = with_remote({}, **adaptive())
    assert not decode_node.submit("late", 100, **remote).is_finished()
