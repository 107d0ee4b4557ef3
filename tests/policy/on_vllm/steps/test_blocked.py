"""Requests that vLLM itself holds back take no slot and no share."""

from concurrent.futures import Future
from unittest import mock

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.outputs import KVConnectorOutput

from tests.policy.on_vllm.harness import Server, slots


class Remote(KVConnectorBase_V1):
    """A store that answers for each request as the test says: (tokens, loads in background)."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.answers = {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return self.answers.get(request.request_id, (0, False))

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _nothing(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = _nothing
    wait_for_save = update_state_after_alloc = _nothing


def with_remote(answers, **arguments):
    transfer = KVTransferConfig(
        kv_connector="Remote", kv_connector_module_path=__name__, kv_role="kv_both"
    )
    server = Server(kv_transfer_config=transfer, **arguments)
    server.scheduler.connector.answers = answers
    return server


def arrived(*names):
    return {"kv_connector_output": KVConnectorOutput(finished_recving=set(names))}


def test_a_request_waiting_for_its_grammar_holds_no_slot_and_keeps_its_place(mode):
    server = Server(**slots(2), **mode)
    parameters = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"))
    compiled = Future()
    request = server.submit("json", 27_000, sampling_params=parameters)
    request.structured_output_request.grammar = compiled
    server.step()
    for name in "abc":
        server.submit(name, 27_000)
    assert server.step() == {"a": 2048, "b": 2048}
    assert server.reasons()["json"] == "not_ready"
    compiled.set_result(mock.Mock())
    server.abort("a")
    assert server.step() == {"b": 2048, "json": 2048}


def test_a_request_over_the_lora_limit_holds_no_slot(mode):
    server = Server(**slots(2), enable_lora=True, max_loras=1, **mode)
    for name, adapter in [("a", 1), ("other", 2), ("b", 1)]:
        server.submit(name, 9000, lora_request=LoRARequest(f"lora-{adapter}", adapter, "/none"))
    assert server.step() == {"a": 2048, "b": 2048}
    assert server.reasons() == {"other": "lora_limit"}
    server.run()
    assert server.finished == ["a", "b", "other"]


def test_a_remote_load_holds_no_slot_and_is_planned_for_when_it_lands():
    server = with_remote({"remote": (1600, True)}, **slots(2))
    server.submit("remote", 27_000)
    for name in "abc":
        server.submit(name, 27_000)
    assert server.step() == {"a": 2048, "b": 2048}
    assert server.step(**arrived("remote")) == {"a": 2048, "b": 2048}
    assert server.step() == {"a": 2048, "b": 2048}
    server.abort("b")
    assert server.step() == {"a": 2048, "remote": 2048}
    server.run()


def test_slots_do_not_ration_remote_loads(policy):
    names = [f"remote-{number}" for number in range(10)]
    server = with_remote(dict.fromkeys(names, (8000, True)), **policy)
    for name in names:
        server.submit(name, 8001)
    assert server.step(**arrived(*names)) == {}
    assert server.step() == dict.fromkeys(names, 1)


def test_a_hit_that_only_the_connector_knows_of_frees_budget_for_others():
    server = with_remote({"a": (8000, False)}, **slots(2))
    for name in "abc":
        server.submit(name, 8100)
    assert server.step() == {"a": 100, "b": 2048, "c": 1948}


@pytest.mark.parametrize("others", [0, 1])
def test_an_undecided_connector_costs_little_budget_and_is_asked_again(others):
    answers = {"undecided": (None, False)}
    server = with_remote(answers, **slots(2))
    server.submit("a", 130_000)
    server.step()
    server.submit("undecided", 100)
    for number in range(others):
        server.submit(f"other-{number}", 60_000)
    wasteful = [number for number in range(25) if sum(server.step().values()) < 4096]
    assert set(wasteful) <= {0, 2, 5, 10, 19}
    del answers["undecided"]
    server.run()
    assert "undecided" in server.finished
