"""A tenant, a tier and targets, from vLLM's app as far as its input processor, on any release."""

from types import SimpleNamespace
from unittest import mock

import pytest
from fastapi import FastAPI, Request, WebSocket
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse
from vllm._prefill.guard.api import front_end
from vllm.entrypoints.serve import register_vllm_serve_api_routers
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from patcher.lab.engine.core import build_config
from tests.policy.on_vllm.harness import DENSE


class Reached(Exception):
    pass


async def as_processed(config, params):
    """The parameters as vLLM's own `add_request` hands them on."""
    engine = mock.Mock(errored=False, vllm_config=config, get_supported_tasks=mock.AsyncMock())
    engine.input_processor.process_inputs.side_effect = Reached
    with pytest.raises(Reached):
        await AsyncLLM.add_request(engine, "a", {"type": "token", "prompt_token_ids": [1]}, params)
    return engine.input_processor.process_inputs.call_args.args[2]


def client_for(**knobs):
    config, app = build_config(DENSE, prefill_policy="adaptive", **knobs), FastAPI()
    app.state.args = SimpleNamespace(**knobs)
    # Its metrics can be registered only once in a process.
    with mock.patch("vllm.entrypoints.serve.instrumentator.register_instrumentator_api_routers"):
        register_vllm_serve_api_routers(app)

    @app.post("/generate")
    async def generate(raw: Request):
        params = SamplingParams(extra_args=(await raw.json()).get("vllm_xargs"))
        return (await as_processed(config, params)).extra_args or {}

    @app.post("/echo")
    async def echo(raw: Request):
        await as_processed(config, PoolingParams())
        return (await raw.body()).decode()

    @app.websocket("/realtime")
    async def realtime(socket: WebSocket):
        await socket.accept()
        await socket.send_json((await as_processed(config, SamplingParams())).extra_args)

    return TestClient(app)


@pytest.fixture(scope="module")
def client():
    return client_for(tenant_header="X-Tenant")


@pytest.fixture
def extra_args(client):
    return lambda headers=None, **body: client.post("/generate", json=body, headers=headers).json()


def test_targets_and_the_flex_tier_reach_the_sampling_parameters(extra_args):
    both = {"target_ttft_ms": 500.0, "target_itl_ms": 37.5}
    assert extra_args({"X-SLO-TTFT-ms": "500", "x-slo-tpot-ms": "37.5"}) == both
    assert extra_args({"x-llm-d-slo-ttft-ms": "500", "x-llm-d-slo-tpot-ms": "37.5"}) == both
    assert extra_args(vllm_xargs={"target_ttft_ms": "500", "target_itl_ms": 37.5}) == both
    assert extra_args(service_tier="flex", vllm_xargs={"a": 1}) == {"service_tier": "flex", "a": 1}
    assert extra_args({"x-service-tier": "flex"}) == {"service_tier": "flex"}


def test_a_header_overrides_the_body_and_llm_ds_present_name_its_earlier_one(extra_args):
    headers = {"x-llm-d-slo-ttft-ms": "1", "x-slo-ttft-ms": "2", "x-service-tier": "default"}
    found = extra_args(headers, vllm_xargs={"target_ttft_ms": 3}, service_tier="flex")
    assert found == {"target_ttft_ms": 1, "service_tier": "default"}


def test_other_requests_are_unchanged(extra_args):
    assert extra_args() == extra_args(service_tier="auto") == {}
    assert extra_args(prompt='{"service_tier": "flex"}', tool={"service_tier": "flex"}) == {}


@pytest.mark.parametrize(
    "body", ['{"service_tier"', '["service_tier"]', "[" * 9999 + '"service_tier"']
)
def test_a_body_that_is_no_request_is_left_to_the_route(client, body):
    headers = {"content-type": "application/json", "x-tenant": "a"}
    assert client.post("/echo", content=body, headers=headers).json() == body


def test_a_bad_value_is_named(extra_args):
    def named(headers=None, **body):
        error = extra_args(headers, **body)["error"]
        assert error["code"] == 400
        assert error["message"].startswith(f"{error['param']} must be")
        return error["param"]

    for value in ("soon", "", "0", "-5", "nan", "inf", "50ms"):
        assert named({"x-slo-tpot-ms": value}) == "x-slo-tpot-ms"
        assert named(vllm_xargs={"target_ttft_ms": value}) == "vllm_xargs.target_ttft_ms"
    assert named(vllm_xargs={"service_tier": "flx"}) == "vllm_xargs.service_tier"
    assert named({"x-service-tier": "flx"}) == "x-service-tier"


def test_the_tenant_comes_only_from_the_header(extra_args):
    claimed = {"tenant": "gold", "a": 1}
    assert extra_args({"x-tenant": "Free"}, vllm_xargs=claimed) == {"tenant": "Free", "a": 1}
    assert extra_args({"x-tenant": ""}, vllm_xargs=claimed) == {"a": 1}
    assert extra_args(vllm_xargs=claimed) == {"a": 1}
    assert extra_args([("x-tenant", "a"), ("X-Tenant", "a")]) == {"tenant": "a"}
    assert extra_args({"x-tenant": "a" * 256}) == {"tenant": "a" * 256}
    assert extra_args({"x-tenant": "équipe".encode()}) == {"tenant": "équipe"}


def test_without_a_tenant_header_the_body_keeps_its_own_field():
    body = {"vllm_xargs": {"tenant": "mine"}}
    response = client_for().post("/generate", json=body, headers={"x-tenant": "a"})
    assert response.json() == {"tenant": "mine"}


@pytest.mark.parametrize("values", [["key" * 86], ["key", "b"], ["key", ""], ["key, b"]])
def test_a_tenant_that_is_too_long_or_in_doubt_is_refused_and_not_quoted(client, values):
    response = client.post("/generate", json={}, headers=[("x-tenant", v) for v in values])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "X-Tenant")
    assert "key" not in response.text


def test_a_websocket_has_a_tenant_too(client):
    with client.websocket_connect("/realtime", headers={"x-tenant": "a"}) as socket:
        assert socket.receive_json() == {"tenant": "a"}
    refused = client.websocket_connect("/realtime", headers={"x-tenant": "a, b"})
    with pytest.raises(WebSocketDenialResponse), refused:
        pass


def test_vllm_never_prints_a_tenant():
    params = SamplingParams(extra_args={"tenant": "a key", "a": 1})
    assert "extra_args={'tenant': '(hidden)', 'a': 1}" in f"{params}"
    assert params.extra_args["tenant"] == "a key"


@pytest.mark.parametrize(
    ("knobs", "is_read"),
    [({}, False), ({"prefill_policy": "adaptive"}, True), ({"record_trace": "/traces"}, True)],
)
def test_a_body_is_buffered_only_if_something_of_ours_is_on(knobs, is_read):
    app = FastAPI()
    app.state.args = SimpleNamespace(**{"prefill_policy": "slots"} | knobs)
    front_end.install_reader(app)
    app.post("/generate")(lambda: None)
    response = TestClient(app).post("/generate", json={"vllm_xargs": {"target_ttft_ms": -1}})
    assert response.status_code == (400 if is_read else 200)
