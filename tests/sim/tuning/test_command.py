"""`tune` and `simulate --html` on vLLM's real scheduler."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from patcher.cli.main import main
from patcher.lab.sim.cost import REFERENCE, SMOOTH
from patcher.lab.sim.job import Job
from patcher.lab.workload import load_trace
from patcher.serve.knobs.env_file import EnvFile
from patcher.serve.knobs.resolve import resolve
from tests.launch.helpers import VARIABLES
from tests.recording.samples import HEADER, row, step_runs, write
from tests.report.pages import Page
from tests.workload.samples import jsonl

# One long prompt, and short ones that arrive while it is computed.
TRACE = jsonl(
    *(
        {"timestamp": 60 * n, "input_length": 200 if n != 1 else 30_000, "output_length": 6}
        | {"hash_ids": list(range(100 * n, 100 * n + (1 if n != 1 else 59)))}
        for n in range(8)
    )
)
TARGETS = ("--ttft-ms", "150", "--tpot-ms", "60")


@pytest.fixture
def command(commands_share_it, tmp_path, monkeypatch, capsys):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    Path("trace").write_text(TRACE)

    def run(name, *options):
        code = main([name, "trace", *options])
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in options else out + err

    return run


def test_the_saved_setting_gives_the_figures_that_tune_showed(command):
    Path(".env").write_text("HF_TOKEN=secret\nMAX_NUM_SEQS=2\n")
    outputs = ("-o", ".env", "--html", "page.html", "--force", "--json")
    code, report = command("tune", *TARGETS, "--runs", "24", *outputs)
    runs = {run["name"]: run for run in report["runs"]}
    assert (code, report["format"], report["times"], report["refusals"]) == (0, 1, "modelled", {})
    assert [*runs][:2] + [*runs][-2:] == ["tuned", "best stock", "stock defaults", "current"]
    assert {run["policy"] for run in runs.values()} == {"stock", "adaptive", "slots"}
    assert runs["current"]["knobs"] == {"max_num_seqs": 2}
    assert runs["tuned"]["value"] > max(runs["stock defaults"]["value"], runs["current"]["value"])

    variables = EnvFile(Path(".env")).variables()
    assert variables.pop("HF_TOKEN") == "secret"
    assert resolve({}, variables).values() == runs["tuned"]["knobs"]
    setting = " ".join(f"{name}={value}" for name, value in variables.items())
    _, again = command("simulate", *TARGETS, "--compare", setting, "--json", "--html", "again.html")
    assert again["runs"][-1]["all"] == runs["tuned"]["all"]

    for name in ("page.html", "again.html"):
        page = Page(Path(name).read_text())
        assert {"Latencies", "Timeline", "Frontier", "Arrivals"} <= page.figures.keys()
        assert "modelled times" in page.text
        assert "secret" not in page.text


def test_a_recording_needs_nothing_else_and_is_reproduced_first(command, shared_simulator):
    machine = replace(SMOOTH, cost=SMOOTH.cost.scaled(3))
    knobs = {"max_num_batched_tokens": 2048, "max_num_seqs": 128}
    job = Job(load_trace("trace"), machine, knobs | {"async_scheduling": False})
    rows = [
        row(r.arrival_s, r.prompt_tokens, r.ttft_ms / 1e3, r.tpot_ms / 1e3, r.output_tokens)
        for r in shared_simulator.submit(job).result().results
    ]
    Path("trace").unlink()
    header = {"async_scheduling": False, "stock_defaults": [4096, 128], "kv_tokens": 140_000}
    write(Path("trace"), [*rows, *step_runs(machine.cost, 8000)], knobs=knobs, **header)
    Path(".env").write_text("MAX_NUM_SEQS=2\nMAX_MODEL_LEN=100\n")
    options = ("--ttft-ms", "900", "--tpot-ms", "200", "--runs", "1", "--kubernetes", "args")
    code, report = command("tune", *options, "--json", "-o", "values.yaml", "--html", "page.html")
    measured, modelled = (report["reproduction"][key]["all"] for key in ("measured", "modelled"))
    for metric in ("ttft_ms", "tpot_ms"):
        assert modelled[metric] == pytest.approx(measured[metric], rel=0.02)
    current = report["runs"][-1]
    assert (code, current["knobs"]) == (0, {"max_num_batched_tokens": 2048})
    assert (current["all"], report["machine"]["shape"]["kv_tokens"]) == (modelled, 140_000)
    assert "but 1 of these 8 are longer, up to 30,000" in report["notes"][0]
    saved = yaml.safe_load(Path("values.yaml").read_text())["args"]
    assert saved and saved[1::2] == list(map(str, report["runs"][0]["knobs"].values()))
    assert "Under the recorded setting" in Page(Path("page.html").read_text()).text


def record_without_a_kv_size(**knobs):
    Path("trace").unlink()
    records = [row(0, ttft_s=0.01, tpot_s=0.01), *step_runs(REFERENCE.cost, 4000, runs=2)]
    write(Path("trace"), records, kv_bytes_per_token=0, knobs=HEADER["knobs"] | knobs)


@pytest.mark.parametrize(
    ("recorded", "options"),
    [
        ({}, ("--host-memory-gib", "64")),
        ({}, ("--kv-offload-gib", "64")),
        ({"kv_offload_gib": 64}, ()),
        ({"kv_offload_gib": 64}, ("--profile", "stock")),  # The recorded setting is run too.
    ],
)
def test_a_host_tier_needs_the_recordings_kv_size(command, recorded, options):
    record_without_a_kv_size(**recorded)
    code, output = command("tune", *TARGETS, *options)
    assert code == 2 and "does not know kv_bytes_per_token" in output


def test_without_a_host_tier_the_kv_size_stays_unknown(command):
    record_without_a_kv_size()
    code, report = command("tune", *TARGETS, "--runs", "1", "--json")
    assert (code, report["machine"]["kv_bytes_per_token"]) == (0, 0)


def test_without_evidence_for_a_winner_nothing_is_saved(command):
    options = ("--limit", "1", "--runs", "1", "--replicas", "2", "-o", "tuned.yaml")
    code, output = command("tune", "--ttft-ms", "1", *options)
    assert (code, Path("tuned.yaml").exists()) == (1, False)
    assert "There is no winner" in output and "2 replicas" in output
    assert "wins" not in output and "PROFILE=" not in output


def test_a_hybrid_model_gets_whole_blocks_within_its_length(command):
    Path(".env").write_text("MAX_MODEL_LEN=2000\n")
    options = ("--cost-model", "reference-hybrid", "--runs", "1", "-o", "tuned.yaml")
    code, output = command("tune", *TARGETS, *options)
    assert code == 0
    assert "To serve them all, pass --max-model-len 30720" in output
    assert "1 failed: longer than the model's 2,000 tokens" in output
    assert "left out" not in output
    assert resolve({}, {}, "tuned.yaml").values().get("max_num_batched_tokens", 0) % 1072 == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "give --ttft-ms, --tpot-ms or both"),
        ((*TARGETS, "-o", "kept"), "pass --force to change its knob lines"),
        ((*TARGETS, "--html", "kept"), "kept exists"),
        ((*TARGETS, "--html", "trace", "--force"), "give --html another name"),
        ((*TARGETS, "-o", "trace", "--force"), "line 1: expected NAME=value"),
        ((*TARGETS, "-o", "missing/.env"), "its folder is missing"),
        ((*TARGETS, "--env-file", "missing"), "is not a file"),
        ((*TARGETS, "--objective", "rate", "--time-scale", "0"), "no rate to raise"),
        ((*TARGETS, "--objective", "rate", "--concurrency", "2"), "use --objective goodput"),
        ((*TARGETS, "--max-model-len", "100"), "no request completes: longer than"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(command, options, words):
    Path("kept").write_text("A=1\n")
    code, output = command("tune", *options)
    assert code == 2
    assert words in output
    assert (Path("kept").read_text(), Path("trace").read_text()) == ("A=1\n", TRACE)
