"""A failure of ours in the API server costs a request its targets, and never its answer."""

from types import SimpleNamespace
from unittest import mock

import anyio
import httpx
import pytest
from fastapi import FastAPI
from prometheus_client import REGISTRY
from vllm._prefill.guard.api import front_end
from vllm._prefill.guard.faults import MARK, Faults
from vllm._prefill.verdict import ACCEPTED, DECIDED_BY
from vllm.v1.metrics.loggers import PrometheusStatLogger

from tests.policy.on_vllm.guard.injection import counting_lines, raising_at
from tests.policy.on_vllm.harness import Server, adaptive


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    monkeypatch.setattr(front_end, "faults", Faults())
    return front_end.faults


def ask(outcome=ACCEPTED, **knobs):
    """Makes the calls that the patch puts in the app and in the engine's client, in their order."""
    app = FastAPI()
    app.state.args = args = SimpleNamespace(
        tenant_header="x-tenant", **knobs or {"shed_late": True}
    )

    @app.post("/v1/completions")
    async def route():
        params = SimpleNamespace(n=1, extra_args={"tenant": "from the body"})
        front_end.stamp(SimpleNamespace(scheduler_config=args), "a prompt", params)
        assert params.extra_args.get("tenant") in ("a", None)
        front_end.mark(SimpleNamespace(request_id="a", sampling_params=params))
        if params.extra_args.get(DECIDED_BY):
            reason = f"{outcome} target_ttft_ms=200"
            verdict = SimpleNamespace(request_id="a", finish_reason=None, stop_reason=reason)
            message, engine = SimpleNamespace(outputs=[verdict]), mock.AsyncMock()
            assert await front_end.take_verdict(message, mock.Mock(), engine)
            if engine.abort_requests_async.called:
                raise RuntimeError("as a route does that needs its request's output")
        return "the answer"

    async def post():
        body = {"vllm_xargs": {"target_itl_ms": 20}, "service_tier": "flex"}
        headers = {"x-slo-ttft-ms": "90", "x-tenant": "a"}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://test/v1/completions", json=body, headers=headers)

    front_end.install_reader(app)
    front_end.install_gate(app)
    return anyio.run(post)


def test_a_raised_target_is_told_where_nothing_can_be_refused():
    assert ask(prefill_policy="adaptive").headers["x-slo-ttft-ms-raised-to"] == "200"


def test_a_refusal_is_sent_though_its_route_raises():
    response = ask("overloaded:2.5")
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")


def test_an_exception_at_any_line_leaves_the_request_answered(faults, log):
    with counting_lines() as runs:
        ask()
    assert len(runs) > 30
    for code, line in runs:
        with raising_at(code, line, 0):
            response = ask()
        assert (response.status_code, response.json()) == (200, "the answer")
    assert faults.take_metrics() == {"fallbacks/front_end": len(runs)}
    assert log.text.count(MARK) == 1


def test_failures_are_published_and_so_is_that_of_publishing(faults):
    def published(cause):
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        name = "vllm:prefill_policy_fallbacks_total"
        return sum(s.value for s in samples if s.name == name and s.labels["cause"] == cause)

    server = Server(**adaptive(), stats=True)
    stat_logger = PrometheusStatLogger(server.scheduler.vllm_config)
    faults.note("front_end", KeyError())
    stat_logger.record(server.scheduler.make_stats(), None)
    assert (published("front_end"), published("metrics")) == (1, 0)
    with mock.patch.object(server.guard, "take_metrics", return_value={"no such series": 1}):
        for _ in range(2):
            stat_logger.record(server.scheduler.make_stats(), None, engine_idx=0)
    assert published("metrics") == 1
