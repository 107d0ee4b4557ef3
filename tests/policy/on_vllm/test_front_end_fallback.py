"""A failure of ours in the API server costs a request its targets, and never its answer."""

from types import SimpleNamespace
from unittest import mock

import anyio
import httpx
import pytest
from fastapi import FastAPI, Request
from prometheus_client import REGISTRY
from vllm._prefill.guard import front_end
from vllm._prefill.guard.faults import MARK, Faults
from vllm._prefill.server.api_verdict import ACCEPTED, DECIDED_BY
from vllm.v1.metrics.loggers import PrometheusStatLogger

from .harness import Server, adaptive
from .injection import counting_lines, raising_at


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    monkeypatch.setattr(front_end, "faults", Faults())
    return front_end.faults


def ask():
    """Makes the calls that the patch puts in a route and in the engine's client, in their order."""
    app = FastAPI()
    app.state.args = SimpleNamespace(shed_late=True)

    @app.post("/v1/completions")
    async def route(raw: Request):
        body = SimpleNamespace(vllm_xargs={"target_itl_ms": 20}, service_tier="flex")
        front_end.gather_targets(body, raw.headers)
        params = SimpleNamespace(n=1, extra_args=body.vllm_xargs)
        front_end.mark(SimpleNamespace(request_id="a", sampling_params=params))
        if params.extra_args.get(DECIDED_BY):
            verdict = SimpleNamespace(request_id="a", finish_reason=None, stop_reason=ACCEPTED)
            assert await front_end.take_verdict(SimpleNamespace(outputs=[verdict]), None, None)
        return "the answer"

    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://test/v1/completions", headers={"x-slo-ttft-ms": "90"})

    front_end.install(app)
    return anyio.run(post)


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
