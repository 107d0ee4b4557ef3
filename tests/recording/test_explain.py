"""What `explain` asks the simulator for, given a recording."""

from unittest import mock

import pytest

from patcher.cli import explain
from patcher.errors import UserError
from patcher.lab.results.record import RequestResult
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import Run
from patcher.policy.recorder.request_ids import digest_of_engine_id
from tests.recording.samples import HEADER, row, step_runs, write

SLOW = REFERENCE.cost.scaled(50)
ENGINE_ID = "0_cmpl-jo@example.com-0-1a2b3c4d"
DIGEST = digest_of_engine_id(ENGINE_ID, HEADER["engine"])
KNOBS = {"max_num_batched_tokens": 512, "prefill_policy": "adaptive"}


@pytest.fixture
def job_of(tmp_path):
    spent = {"own": 600_000, "kv_room": 5_000_000}
    block = {"stock": True, "at": 16, "seconds": 16, "gaps": []}
    records = [*step_runs(SLOW), row(1, ttft_s=5.6, spent=spent, id_digest=DIGEST), row(20), block]
    write(tmp_path, records, knobs=KNOBS, async_scheduling=False)
    write(tmp_path, [row(30)], knobs=KNOBS, engine="another")

    def run(*arguments, simulated_s=5.5):
        with mock.patch.object(explain, "Simulator") as simulator:
            submit = simulator.return_value.__enter__.return_value.submit
            submit.return_value.result.return_value = Run(
                [RequestResult("0", 0, 10, 0, simulated_s, 9)], 512
            )
            explain.main([str(tmp_path), *arguments])
        return submit.called and submit.call_args.args[0]

    return run


def test_it_takes_the_recorded_machine_knobs_and_engine(job_of, capsys):
    job = job_of("--request", "0")
    assert job.machine.cost.alone_seconds(500) == pytest.approx(SLOW.alone_seconds(500), rel=0.05)
    assert job.arguments.items() >= (KNOBS | {"async_scheduling": False}).items()
    assert [request.id for request in job.trace.requests] == ["0", "1"]
    assert (
        "after 5.60 s: waiting for KV room 5.00 s, its own prefill 0.60 s."
        in capsys.readouterr().out
    )


def test_a_request_in_a_trials_stock_block_is_shown_under_stock(job_of):
    job = job_of("--request", "1")
    assert not job.patched and job.arguments["max_num_batched_tokens"] == 512


def test_flags_replace_what_was_recorded(job_of):
    job = job_of("--cost-model", "reference", "--profile", "mixed", "--async-scheduling")
    assert job.machine == REFERENCE and job.arguments["max_num_partial_prefills"] == 4


def test_a_recording_alone_lists_its_slowest_requests_without_simulating(job_of, capsys):
    assert not job_of()
    first, second, *_ = (line for line in capsys.readouterr().out.splitlines() if "1970" in line)
    assert first.split()[0] == "0" and "KV room 5.00 s" in first and "adaptive" in first
    assert "stock" in second


@pytest.mark.parametrize("name", [ENGINE_ID, "cmpl-jo@example.com", "jo@example.com"])
def test_the_id_from_the_log_or_the_client_finds_it_and_is_not_in_the_files(job_of, tmp_path, name):
    assert job_of("--request", name).window.request == "0"
    assert not any("example" in path.read_text() for path in tmp_path.glob("*.jsonl"))


def test_an_unknown_id_is_an_error(job_of):
    with pytest.raises(UserError, match="no request with the id 'cmpl-other'"):
        job_of("--request", "cmpl-other")


def test_it_names_a_trials_arm(job_of, capsys):
    job_of("--request", "1")
    assert "in the stock arm" in capsys.readouterr().out


@pytest.mark.parametrize(("simulated_s", "differs"), [(5.5, False), (2, True), (9, True)])
def test_it_says_when_the_simulated_steps_disagree(job_of, capsys, simulated_s, differs):
    job_of("--request", "0", simulated_s=simulated_s)
    assert ("do not match" in capsys.readouterr().out) == differs


def test_an_older_recording_with_drafts_is_not_read_as_one_without(job_of, tmp_path):
    write(tmp_path, [row(40)], engine="drafts", format=2, unmodelled=["speculative decoding"])
    with pytest.raises(UserError, match="with speculative decoding, but lacks its acceptance"):
        job_of("--request", "0")
    job = job_of("--request", "0", "--draft-tokens", "3", "--draft-acceptance", "0.6")
    assert (job.machine.shape.draft_tokens, job.machine.shape.draft_acceptance) == (3, 0.6)
    assert job.machine.name.endswith("with drafts of 3 tokens, 60% accepted")
    assert not job_of("--request", "0", "--draft-tokens", "0").machine.shape.draft_tokens
