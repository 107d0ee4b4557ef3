"""The right value for each set-up that is modelled on a public report."""

from collections import deque
from dataclasses import replace
from statistics import fmean

import pytest
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams

from benchmarks.quality.regret.bound import shares_of_bound, times_of
from patcher.lab.results.record import RequestResult
from patcher.lab.sim.hashes import block_hasher
from patcher.lab.sim.run import Simulation
from tests.policy.on_vllm.harness import Server

from . import cases

pytestmark = [
    pytest.mark.long_run,
    pytest.mark.parametrize("target_ms", [None, 50], ids=["no target", "50 ms"]),
]

ADAPTERS = ("decode", "prompt", "chat")
MOST_STEPS = 50_000


def play(job):
    return Simulation(job).run().results


def serve(job, fields_of):
    """Like `play`, for requests with fields of vLLM's own that a trace cannot hold."""
    arguments, shape = dict(job.arguments), job.machine.shape
    budget = arguments.pop("max_num_batched_tokens")
    seqs = arguments.pop("max_num_seqs", job.machine.default_sequences)
    server = Server(shape, budget, seqs, **arguments)
    to_come, results = deque(job.trace.requests), {}
    for _ in range(MOST_STEPS):
        if not (server.scheduler.has_unfinished_requests() or server.in_flight):
            if not to_come:
                return list(results.values())
            server.now = max(server.now, to_come[0].arrival_s)
        while to_come and to_come[0].arrival_s <= server.now:
            new = to_come.popleft()
            fields = fields_of(new) | {
                "arrival_time": new.arrival_s,
                "block_hasher": block_hasher(
                    job.trace.prefixes, new, len(results), shape.block_size
                ),
            }
            server.submit(new.id, new.prompt_tokens, new.output_tokens, **fields)
            results[new.id] = RequestResult(new.id, new.arrival_s, new.prompt_tokens)
        if server.scheduler.has_unfinished_requests():
            server.schedule()
            if len(server.in_flight) < server.max_in_flight:
                continue
        for output in server.finish_oldest():
            if output.new_token_ids:
                results[output.request_id].add_tokens(server.now)
    pytest.fail("the scheduler stalled")


@pytest.fixture
def both(stock):
    def jobs(pair):
        return replace(pair.stock, arguments=pair.stock.arguments | stock(True)), pair.ours

    return jobs


def assert_inside_the_bound(theirs, ours, target_ms):
    ours, theirs = times_of(ours), times_of(theirs)
    shares = shares_of_bound(ours, theirs, has_target=target_ms is not None)
    assert max(shares.values()) <= 1, (ours, theirs)


def waits_s(results, start):
    return [result.ttft_ms / 1e3 for result in results if result.id.startswith(start)]


def test_an_overdue_prompt_gets_an_adapter_slot(both, target_ms):
    def adapter(request):
        name = request.id.split()[0]
        return {"lora_request": LoRARequest(name, 1 + ADAPTERS.index(name), "/none")}

    theirs, ours = (serve(job, adapter) for job in both(cases.another_adapter(target_ms)))
    assert_inside_the_bound(theirs, ours, target_ms)


def test_scored_prompts_delay_chat_no_more_for_sharing_a_prefix(target_ms):
    def scoring(request):
        if not request.id.startswith("scored"):
            return {}
        return {"sampling_params": SamplingParams(max_tokens=1, prompt_logprobs=1)}

    sharing, apart = (
        fmean(waits_s(serve(cases.scoring_beside_chat(target_ms, shared).ours, scoring), "chat"))
        for shared in (6000, 0)
    )
    assert sharing <= 1.2 * apart
    assert sharing <= 0.25


def test_a_document_stays_cached_until_its_questions_have_run(both, target_ms):
    assert_inside_the_bound(*map(play, both(cases.sorted_batch(target_ms))), target_ms)


@pytest.mark.parametrize("budget", [2048, 8192, 16_384])
def test_sliding_windows_keep_the_bound_at_any_budget(both, target_ms, budget):
    assert_inside_the_bound(*map(play, both(cases.sliding_windows(target_ms, budget))), target_ms)


def test_a_client_that_can_wait_an_hour_passes_nobody(target_ms):
    results = play(cases.loose_target(target_ms).ours)
    assert not any(result.failed for result in results)
    assert max(waits_s(results, "short")) <= 0.2
