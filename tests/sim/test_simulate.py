"""The simulator, on the real scheduler."""

import json
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from patcher.cli import explain, simulate
from patcher.cli.main import main
from patcher.errors import UserError
from patcher.lab.engine import interpreter
from patcher.lab.engine.trees import reverted_copy
from patcher.lab.report.simulation_text import format_steps
from patcher.lab.results.targets import Targets
from patcher.lab.sim.comparison import parse_setting, settings_to_compare
from patcher.lab.sim.cost import REFERENCE, REFERENCE_HYBRID
from patcher.lab.sim.job import Job, job_for
from patcher.lab.sim.pool import Pool, SettingRefused
from patcher.lab.sim.simulator import Simulator
from patcher.lab.workload import Request, Trace, load_trace
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.policy.step.reasons import Reason
from patcher.rewrite.edits import SCHEDULER
from patcher.rewrite.install import find_install
from patcher.serve.knobs.resolve import resolve
from patcher.serve.knobs.table import KNOBS
from tests.rewrite.trees import Tree

STOCK = resolve({}, {})


@pytest.fixture(scope="module")
def simulator():
    with Simulator("0.35.0", workers=1) as running:
        yield running


@pytest.fixture
def command(simulator, monkeypatch, capsys):
    """Runs a command on the module's workers, and returns what it printed."""
    for variable in ("PROFILE", *(knob.variable for knob in KNOBS)):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(Simulator, "__exit__", lambda *_: None)
    for module in (simulate, explain):
        monkeypatch.setattr(module, "Simulator", lambda version: simulator)

    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


def write_trace(folder, *requests):
    """Each request is (ms, prompt tokens, output tokens, ids of its 512-token blocks)."""
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    lines = (json.dumps(dict(zip(names, request, strict=False))) for request in requests)
    (folder / "trace.jsonl").write_text("\n".join(lines))
    return str(folder / "trace.jsonl")


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_lone_request_takes_the_cost_models_time(simulator, tmp_path, overlapped):
    trace = load_trace(write_trace(tmp_path, (0, 10_000, 3)))
    [run] = simulator.run_all([job_for(trace, REFERENCE, STOCK, async_scheduling=overlapped)])
    [result], seconds = run.results, REFERENCE.cost.step_seconds
    assert result.first_token_s == pytest.approx(seconds([8192], [0]) + seconds([1808], [8192]))
    assert list(result.gaps_s) == pytest.approx([seconds([1], [10_000]), seconds([1], [10_001])])


@pytest.mark.parametrize(("machine", "hit"), [(REFERENCE, 2048), (REFERENCE_HYBRID, 0)])
def test_the_prefix_cache_follows_the_trace(simulator, tmp_path, machine, hit):
    first, branch = (0, 3072, 2, [1, 2, 3, 4, 5, 6]), (9000, 2560, 2, [1, 2, 3, 4, 9])
    repeat = (18_000, 3072, 2, first[3])
    trace = load_trace(write_trace(tmp_path, first, branch, repeat))
    [run] = simulator.run_all([job_for(trace, machine, STOCK)])
    whole = (3072 - 1) // machine.shape.block_size * machine.shape.block_size
    assert [result.cached_tokens for result in run.results] == [0, hit, whole]


def test_a_scored_prompt_fills_the_cache_and_never_reads_it(simulator):
    trace = load_trace("poisson:rate=0.01,prompt=1100,output=2,shared=1024,requests=3")
    trace.requests[:2] = [request._replace(prompt_logprobs=True) for request in trace.requests[:2]]
    [run] = simulator.run_all([job_for(trace, REFERENCE, STOCK)])
    assert [result.cached_tokens for result in run.results] == [0, 0, 1024]


def test_simulate_reports_by_tenant(command):
    stream = "rate=9,prompt=100,output=2,requests=2,tenant="
    arguments = ("simulate", f"poisson:{stream}chat+{stream}flood", "--profile", "adaptive")
    text = command(*arguments)
    assert "flood     adaptive" in text
    assert "no column shares the machine" in text
    for run in json.loads(command(*arguments, "--tenant-header", "x-team", "--json"))["runs"]:
        assert {name: own["requests"] for name, own in run["tenants"].items()} == {
            "chat": 2,
            "flood": 2,
        }


def test_a_profile_that_is_named_as_the_traffic_gets_another_heading(command):
    arguments = ("simulate", "mixed", "--limit", "3", "--compare", "mixed")
    assert "stock    profile mixed\n" in command(*arguments)
    assert json.loads(command(*arguments, "--json"))["runs"][1]["name"] == "mixed"


def test_runs_are_deterministic_and_adaptive_keeps_its_target(simulator):
    job = job_for(load_trace("mixed").select(0, 60), REFERENCE, parse_setting("TARGET_ITL_MS=50"))
    first, second = simulator.run_all([job, job])
    assert first.results == second.results
    gaps = sorted(gap for result in first.results for gap in result.gaps_s)
    assert 0.045 < gaps[len(gaps) * 99 // 100] <= 0.055


def test_stock_is_the_unpatched_source(simulator):
    trace = load_trace("mixed").select(0, 1)
    assert not job_for(trace, REFERENCE, resolve({"max_num_partial_prefills": 1}, {})).patched
    with pytest.raises(SettingRefused, match="max_num_partial_prefills"):
        simulator.run_all([Job(trace, REFERENCE, {"max_num_partial_prefills": 1})])


def test_a_small_cache_preempts_and_an_oversized_request_fails(simulator, tmp_path):
    shape = replace(REFERENCE.shape, max_model_len=2048, kv_tokens=2400)
    trace = load_trace(write_trace(tmp_path, (0, 1000, 600), (0, 1000, 600), (0, 5000, 1)))
    [run] = simulator.run_all([job_for(trace, replace(REFERENCE, shape=shape), STOCK)])
    assert [result.output_tokens for result in run.results] == [600, 600, 0]
    assert run.results[1].preemptions > 0
    assert 0 < run.recomputed_tokens == pytest.approx(run.computed_tokens - 2 * 1599, abs=2)
    assert "longer than the model's 2,048 tokens" in run.results[2].error


def conversations(count, turns, think_s=1.0):
    """Each starts at once with 2,000 tokens of its own, and adds 160 a turn."""
    tree, requests = PrefixTree(), []
    for session in map(str, range(count)):
        node, after = ROOT, ()
        for turn in range(turns):
            node = tree.extend(node, 2000 + 160 * turn)
            request = Request(f"{session}.{turn}", 0.0, tree.end[node], 4, 0, node)
            requests.append(request._replace(session=session, after=after, think_s=think_s))
            after = (request.id,)
    return Trace("conversations", "built-in", requests, tree)


def test_a_turn_follows_the_one_before_and_a_session_follows_another(simulator):
    [run] = simulator.run_all([Job(conversations(2, 2).paced(concurrency=1), REFERENCE)])
    assert [result.id for result in run.results] == ["0.0", "0.1", "1.0", "1.1"]
    pauses = [after.arrival_s - before.finish_s for before, after in pairwise(run.results)]
    assert pauses == pytest.approx([1, 0, 1])
    assert [result.cached_tokens for result in run.results] == [0, 2000, 0, 2000]


def test_a_request_still_waiting_at_the_time_limit_counts(simulator, tmp_path):
    trace = load_trace(write_trace(tmp_path, (0, 100, 2), (100, 100_000, 2), (5000, 100, 2)))
    [run] = simulator.run_all([Job(trace.paced(time_limit_s=2), REFERENCE)])
    done, waiting = run.results
    assert (done.completed, waiting.completed, waiting.failed) == (True, False, False)
    assert waiting.ttft_ms == pytest.approx(1900)


def test_stocks_queue_limit_refuses_requests_until_the_queue_has_drained(simulator, tmp_path):
    trace = load_trace(write_trace(tmp_path, (0, 9000, 500), (10, 100, 2), (1003, 100, 2)))
    [run] = simulator.run_all([Job(trace, REFERENCE, {"max_num_queued_tokens": 8000})])
    assert [result.refused for result in run.results] == [False, True, False]


def test_a_requests_own_target_and_class_reach_the_policy(simulator):
    def run(**fields):
        trace = load_trace("mixed").select(0, 40).scale_time(0.1)
        trace = replace(trace, requests=[request._replace(**fields) for request in trace.requests])
        settings = parse_setting("adaptive TARGET_TTFT_MS=100 SHED_LATE=1")
        return simulator.submit(job_for(trace, REFERENCE, settings)).result()

    hurried, patient, flex = run(), run(target_ttft_ms=600_000.0), run(service_tier="flex")
    refused = [result for result in hurried.results if result.refused]
    assert refused
    assert not any(result.output_tokens for result in refused)
    assert all(result.completed for result in patient.results)
    assert {result.service_tier for result in flex.results} == {"flex"}
    assert flex.policy_metrics != hurried.policy_metrics


def test_a_run_gives_up_after_enough_misses(simulator):
    job = Job(conversations(1, 5), REFERENCE)
    strict, lenient = simulator.run_all(
        replace(job, give_up=(Targets(ttft_ms=limit), 2)) for limit in (1, 30)
    )
    assert (strict.gave_up, len(strict.results)) == (True, 2)
    assert (lenient.gave_up, len(lenient.results)) == (False, 5)


def test_a_worker_that_crashes_is_explained_and_replaced(simulator):
    job = Job(conversations(1, 2), REFERENCE)
    with pytest.raises(UserError, match="scheduler stopped: KeyError: 'nonsense'"):
        simulator.run_all([replace(job, routing="nonsense")])
    assert all(len(run.results) == 2 for run in simulator.run_all([job] * 3))


def test_a_tree_that_cannot_be_imported_is_explained(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('it is broken')")
    pool = Pool(Path(sys.executable), tmp_path)
    for _ in range(2):
        with pytest.raises(UserError, match="scheduler stopped: ImportError: it is broken"):
            pool.run(Job(conversations(1, 2), REFERENCE), lambda finished: None)
    pool.kill()
    pool.close()


def test_each_replica_has_its_own_cache_and_device(simulator):
    job = Job(conversations(3, 2), REFERENCE, replicas=2)
    in_turn, by_prefix = simulator.run_all(
        replace(job, routing=name) for name in ("round_robin", "cache_aware")
    )
    assert (in_turn.routed, by_prefix.routed) == ([3, 3], [4, 2])
    assert [result.cached_tokens for result in by_prefix.results[3:]] == [2000] * 3
    assert 0 in [result.cached_tokens for result in in_turn.results[3:]]
    assert in_turn.results[1].first_token_s == pytest.approx(REFERENCE.cost.alone_seconds(2000))


def test_ranks_in_lock_step_wait_for_the_slowest(simulator, tmp_path):
    trace = load_trace(write_trace(tmp_path, (0, 8000, 1), (0, 10, 1)))
    [run] = simulator.run_all([Job(trace, REFERENCE, lock_step_ranks=2)])
    slowest = REFERENCE.cost.alone_seconds(8000)
    assert [result.first_token_s for result in run.results] == pytest.approx([slowest] * 2)


def test_simulate_runs_sessions_on_replicas_with_a_host_tier(command):
    arguments = ("agents", "--concurrency", 4, "--time-limit-s", 8, "--kv-offloading-size", 8)
    report = json.loads(command("simulate", *arguments, "--replicas", 2, "--json"))
    stock, tiered = report["runs"]
    assert tiered["knobs"] == {"kv_offload_gib": 8}
    for run in (stock, tiered):
        assert (run["sessions"]["started"], run["failed"]) == (4, 0)
        assert len(run["routed"]) == 2
        assert sum(run["routed"]) == run["requests"] > 4


def test_simulate_compares_settings_and_says_that_times_are_modelled(
    command, monkeypatch, tmp_path
):
    trace = write_trace(tmp_path, (0, 60_000, 5), (10, 60_000, 5), (20, 200, 5))
    monkeypatch.setenv("PROFILE", "mixed")
    report = json.loads(command("simulate", trace, "--json", "--compare", "adaptive"))
    runs = {run["name"]: run for run in report["runs"]}
    assert list(runs) == ["stock", "stock, same budget", "mixed", "adaptive"]
    assert {report["times"], *(run["times"] for run in runs.values())} == {"modelled"}
    waits = {name: run["short"]["ttft_ms"]["max"] for name, run in runs.items()}
    assert max(waits["mixed"], waits["adaptive"]) < waits["stock, same budget"] / 2
    assert "Times are modelled" in command("simulate", trace)


def test_explain_gives_the_policys_reasons(command, tmp_path):
    trace = write_trace(tmp_path, (0, 27_000, 5), (0, 27_000, 5), (0, 300, 5))
    arguments = ("explain", trace, "--max-long-partial-prefills", 1, "--profile", "trace-round1")
    [step] = json.loads(command(*arguments, "--steps", 1, "--json"))["steps"]
    assert [chunk["tokens"] for chunk in step["chunks"]] == [3796, 300]
    assert list(step["passed_over"].values()) == ["long_slots"]
    text = command(*arguments)
    assert "MAX_LONG_PARTIAL_PREFILLS long prompts are already" in text
    assert "Times are modelled" in text


@pytest.mark.parametrize("reason", Reason)
def test_explain_has_words_for_every_reason(reason):
    step = {"number": 1, "scheduled_s": 0, "duration_s": 0, "decodes": 1, "chunks": []}
    text = format_steps([step | {"passed_over": {"a": reason.value}}], 8)
    assert " " in text.partition("a: ")[2]


def test_with_nothing_asked_for_the_shipped_profiles_are_compared():
    assert set(settings_to_compare(STOCK, [])) >= {"stock", "adaptive", "mixed", "trace-round1"}


def test_a_policy_is_not_credited_with_the_host_tier():
    compared = settings_to_compare(parse_setting("adaptive KV_OFFLOAD_GIB=64"), [])
    assert compared["stock, same budget"].values()["kv_offload_gib"] == 64


def test_a_bad_setting_names_the_cause():
    with pytest.raises(UserError, match="MAX_SEQS in 'mixed MAX_SEQS=3' is not a knob"):
        parse_setting("mixed MAX_SEQS=3")


def test_stock_comes_from_a_patched_install_without_touching_it(tmp_path, monkeypatch):
    installed, stock = Tree.patched("0.24.0", tmp_path / "a"), Tree.stock("0.24.0", tmp_path / "b")
    before = installed.snapshot()
    monkeypatch.setenv("PREFILL_CACHE_DIR", str(tmp_path / "cache"))
    copy = reverted_copy(find_install(installed.root))
    assert (copy / "vllm" / SCHEDULER).read_bytes() == stock.scheduler.read_bytes()
    assert installed.snapshot() == before


def test_without_vllm_it_names_the_command_that_sets_it_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PREFILL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(interpreter, "_TELLTALES", ("no_such_package",))
    assert main(["simulate", "mixed"]) == 2
    assert "Run `vllm-prefill setup`" in capsys.readouterr().err
    assert "vllm" not in sys.modules
