"""What `explain` asks the simulator for, given a recording."""

from unittest import mock

import pytest

from patcher.cli import explain
from patcher.lab.sim.cost import REFERENCE
from patcher.lab.sim.job import Run
from tests.recording.samples import row, step_runs, write

SLOW = REFERENCE.cost.scaled(50)
KNOBS = {"max_num_batched_tokens": 512, "prefill_policy": "adaptive"}


@pytest.fixture
def job_of(tmp_path):
    spent = {"own": 600_000, "kv_room": 5_000_000}
    block = {"stock": True, "at": 16, "seconds": 16, "gaps": []}
    records = [*step_runs(SLOW), row(1, ttft_s=5.6, spent=spent), row(20), block]
    write(tmp_path, records, knobs=KNOBS, async_scheduling=False)
    write(tmp_path, [row(30)], knobs=KNOBS, engine="another")

    def run(*arguments):
        with mock.patch.object(explain, "Simulator") as simulator:
            submit = simulator.return_value.__enter__.return_value.submit
            submit.return_value.result.return_value = Run([], 512)
            explain.main([str(tmp_path), *arguments])
        return submit.call_args.args[0]

    return run


def test_it_takes_the_recorded_machine_knobs_and_engine(job_of, capsys):
    job = job_of("--request", "0")
    assert job.machine.cost.alone_seconds(500) == pytest.approx(SLOW.alone_seconds(500), rel=0.05)
    assert job.arguments.items() >= (KNOBS | {"async_scheduling": False}).items()
    assert [request.id for request in job.trace.requests] == ["0", "1"]
    assert "after 5.60 s: KV room 5.00 s, its own work 0.60 s." in capsys.readouterr().out


def test_a_request_in_a_trials_stock_block_is_shown_under_stock(job_of):
    job = job_of("--request", "1")
    assert not job.patched and job.arguments["max_num_batched_tokens"] == 512


def test_flags_replace_what_was_recorded(job_of):
    job = job_of("--cost-model", "reference", "--profile", "mixed", "--async-scheduling")
    assert job.machine == REFERENCE and job.arguments["max_num_partial_prefills"] == 4
