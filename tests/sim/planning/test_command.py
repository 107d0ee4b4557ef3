import json
from pathlib import Path

import pytest
from dotenv import dotenv_values

from patcher.cli.main import main
from patcher.lab.sim.simulator import Simulator

MODEL = Path(__file__).parents[1] / "model_cases/all_full_attention"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Forty prompts of 4,000 tokens, one each 0.25 s."""
    monkeypatch.chdir(tmp_path)
    rows = ({"timestamp": 250 * n, "input_length": 4000, "output_length": 4} for n in range(40))
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return lambda flags: main(["plan", "trace.jsonl", "--model-config", str(MODEL), *flags.split()])


def test_a_plan_on_vllms_scheduler(plan, commands_share_it, capsys):
    # A prompt takes an H100 about 25 ms, so two cannot keep up with 100 a second, and three can.
    flags = "--gpu h100,l4 --tensor-parallel-size 1 --rate 100 --ttft-ms 90 --price h100=2,l4=1"
    assert plan(f"{flags} --json -o .env --html plan.html") == 0
    found = json.loads(capsys.readouterr().out)
    assert [each.split(":")[0] for each in found["ruled_out"]] == ["l4"]
    assert sorted(each["policy"] for each in found["options"]) == ["adaptive", "stock"]
    best = found["options"][0]
    assert (best["gpus"], best["cost_per_hour"]) == (3, 6)
    assert best["summary"]["inside_targets"] >= 0.9 > best["inside_targets_if_slower"]
    saved = dotenv_values(".env")
    assert (saved["REPLICA_3_GPUS"], saved["ROUTER_POLICY"]) == ("2", best["routing"])
    assert "3 x h100" in Path("plan.html").read_text()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--gpu l4 --ttft-ms 50", "l4: even on an idle server with every prefix cached, 100.0%"),
        ("--gpu h100 --ttft-ms 500 --max-model-len 2000", "pass --max-model-len 4096"),
        ("--gpu h100 --ttft-ms 500 --rate 1000 --max-gpus 8", "h100: the work alone needs"),
        ("--gpu h100 --ttft-ms 500 --data-parallel-size 2", "has no experts"),
        ("--gpu l4 --gpu-memory-gib 3.6 --ttft-ms 500", "does not fit on l4"),
        ("--gpu l4 --tensor-parallel-size 1 --kv-tokens 2048 --ttft-ms 500", "needs 4,004"),
    ],
)
def test_the_bounds_rule_out_without_simulating(plan, capsys, monkeypatch, flags, reason):
    monkeypatch.delattr(Simulator, "__enter__")
    assert plan(f"{flags} -o .env") == 1
    assert reason in capsys.readouterr().out
    assert not Path(".env").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu h100", "nothing to plan for"),
        ("--gpu h100,h1000 --ttft-ms 500", "no data sheet for the GPU 'h1000'"),
        ("--gpu h100,h200 --ttft-ms 500 --price h100=2", "see h200"),
        ("--gpu h100,h200 --ttft-ms 500 --gpu-tflops 1", "describes one GPU"),
        ("--gpu h100 --ttft-ms 500 --kv-tokens 9000", "needs one --gpu and"),
        ("--gpu h100 --ttft-ms 500 --rate 1 --concurrency 4", "--rate needs arrival times"),
        ("--gpu h100 --ttft-ms 500 -o fleet.yaml", "add --kubernetes"),
        ("--gpu h100 --ttft-ms 500 --draft-tokens 3", "give both --draft-tokens and"),
    ],
)
def test_flags_that_are_refused(plan, capsys, flags, message):
    assert plan(flags)
    assert message in capsys.readouterr().err


def test_drafts_meet_a_tpot_that_no_step_does_and_kubernetes_args_need_no_file(
    plan, commands_share_it, capsys
):
    flags = "--gpu h100 --tensor-parallel-size 1 --tpot-ms 1.5 --kubernetes args --max-gpus 2"
    assert plan(flags) == 1
    assert plan(f"{flags} --draft-tokens 3 --draft-acceptance 1") == 0
    printed = capsys.readouterr()
    assert "args:\n" in printed.out and "add your --speculative-config" in printed.err
