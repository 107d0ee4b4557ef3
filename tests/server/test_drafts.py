"""N-gram speculation on the CPU server, with real weights."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.server.serving import SERVE, cpu_tree, serving
from patcher.lab.engine.trees import patched_tree
from patcher.lab.results.recorded import recorded_run
from patcher.lab.workload import load_trace
from patcher.lab.workload.recording import recorded_drafts
from patcher.lab.workload.recording_files import load_recording

from .test_real_weights import CHAT

pytestmark = [pytest.mark.server, pytest.mark.slow]

NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
DRAFTING = CHAT | {
    "EXTRA_ARGS": f"{CHAT['EXTRA_ARGS']} --speculative-config '{json.dumps(NGRAMS)}'"
}
PROMPTS = [
    " ".join(f"Box {n} holds {n * seed % 5} apples." for n in range(3 + seed * 7 % 20))
    for seed in range(16)
]


def answers(server):
    def ask(number):
        time.sleep(1.5 * number)
        body = {"prompt": PROMPTS[number], "temperature": 0, "max_tokens": 40, "ignore_eos": True}
        return server.call("/v1/completions", body)

    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        return list(clients.map(ask, range(len(PROMPTS))))


def run(*arguments):
    command = [*SERVE[:-1], *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_answers_equal_stocks_and_a_fit_to_the_recording_predicts_its_tpot(tmp_path):
    traces = tmp_path / "traces"
    with serving(cpu_tree(), SERVE, tmp_path / "stock", **DRAFTING) as server:
        theirs = answers(server)
    ours = DRAFTING | {"PROFILE": "adaptive", "RECORD_TRACE": str(traces)}
    with serving(patched_tree(cpu_tree()), SERVE, tmp_path / "ours", **ours) as server:
        mine = answers(server)
        counted = "vllm:spec_decode_num_{}_tokens_total".format
        acceptance = server.metric(counted("accepted")) / server.metric(counted("draft"))
    assert [each["choices"][0]["text"] for each in mine] == [
        each["choices"][0]["text"] for each in theirs
    ]
    drafts = recorded_drafts(traces)
    assert drafts["draft_method"] == "ngram"
    assert drafts["draft_acceptance"] == pytest.approx(acceptance, abs=0.08)

    run("calibrate", "--recorded", traces, "-o", cost := tmp_path / "cost.yaml")
    setting = ("--profile", "adaptive", "--max-num-batched-tokens", 128, "--no-async-scheduling")
    simulated = json.loads(run("simulate", traces, "--cost-model", cost, *setting, "--json"))
    measured = recorded_run(load_recording(traces), load_trace(str(traces))).summary
    modelled_ms, measured_ms = (
        s["all"]["tpot_ms"]["mean"] for s in (simulated["runs"][-1], measured)
    )
    print(f"{drafts}; vLLM counts {acceptance:.2f}; TPOT {modelled_ms} for {measured_ms} measured")
    assert modelled_ms == pytest.approx(measured_ms, rel=0.25)
    assert "As measured" in run("explain", traces, "--request", mine[3]["id"])
