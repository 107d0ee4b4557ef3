"""`tune` and `simulate --html` on vLLM's real scheduler."""

import json
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest

from patcher.cli.main import main
from patcher.knobs.env_file import EnvFile
from patcher.knobs.resolve import resolve
from patcher.sim.simulator import Simulator
from tests.launch.helpers import VARIABLES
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


@pytest.fixture(scope="module")
def simulator():
    with Simulator(workers=1) as shared:
        yield shared


@pytest.fixture
def command(simulator, tmp_path, monkeypatch, capsys):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for module in ("tune", "simulate"):
        monkeypatch.setattr(f"patcher.cli.{module}.Simulator", lambda _: nullcontext(simulator))
    monkeypatch.chdir(tmp_path)
    Path("trace").write_text(TRACE)

    def run(name, *options):
        code = main([name, "trace", *options])
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in options else out + err

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_the_saved_setting_gives_the_figures_that_tune_showed(command):
    Path(".env").write_text("HF_TOKEN=secret\nMAX_NUM_SEQS=2\n")
    outputs = ("-o", ".env", "--html", "page.html", "--force", "--json")
    code, report = command("tune", *TARGETS, "--runs", "30", *outputs)
    runs = {run["name"]: run for run in report["runs"]}
    assert (code, report["format"], report["times"], report["refusals"]) == (0, 1, "modelled", {})
    assert list(runs) == ["tuned", "best stock", "stock defaults", "current"]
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


def test_a_hybrid_model_gets_whole_blocks_within_its_length(command):
    Path(".env").write_text("MAX_MODEL_LEN=2000\n")
    options = ("--cost-model", "reference-hybrid", "--runs", "1", "-o", "tuned.yaml")
    code, output = command("tune", *TARGETS, *options)
    assert code == 0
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
        ((*TARGETS, "--max-model-len", "100"), "no request completes: longer than"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(command, options, words):
    Path("kept").write_text("A=1\n")
    code, output = command("tune", *options)
    assert code == 2
    assert words in output
    assert (Path("kept").read_text(), Path("trace").read_text()) == ("A=1\n", TRACE)
