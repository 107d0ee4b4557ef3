import json
import subprocess
import sys
from pathlib import Path

import pytest

from patcher.cli.main import main
from patcher.files import write_lines
from patcher.lab.workload import load_trace
from patcher.lab.workload.describe import describe
from tests.workload.samples import chat, jsonl, logged, mooncake, prompts_of, shared_lengths

FILES = {
    "log": jsonl(logged(0, chat("secret", priority=2), "x"), logged(7, chat("secret", "a", "b"))),
    "blocks": jsonl(mooncake(0, 600, [0, 1]), mooncake(1, 900, [0, 1]), mooncake(2, 513, [0, 2])),
}


@pytest.mark.parametrize("source", ["trace-round1", "mixed", *FILES])
def test_an_export_reads_back_the_same(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    if source in FILES:
        Path(source).write_text(FILES[source])
    assert main(["trace", source, "--seed", "3", "--export", "out.jsonl"]) == 0
    original, copy = load_trace(source, seed=3), load_trace("out.jsonl")
    assert [r[:5] for r in copy.requests] == [r[:5] for r in original.requests]
    naming = {"name": "", "trace_format": "", "notes": []}
    assert describe(copy) | naming == describe(original) | naming
    assert shared_lengths(prompts_of(copy.select(limit=22))) == shared_lengths(
        prompts_of(original.select(limit=22))
    )
    assert "secret" not in Path("out.jsonl").read_text()


def test_export_replaces_a_file_only_when_forced(tmp_path, capsys):
    path = tmp_path / "out"
    path.write_text("mine")
    assert main(["trace", "mixed", "--export", str(path)]) == 2
    assert "--force" in capsys.readouterr().err
    assert path.read_text() == "mine"
    assert main(["trace", "mixed", "--export", str(path), "--force"]) == 0
    assert len(load_trace(str(path)).requests) == 400


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def lines():
        yield "new"
        raise KeyboardInterrupt

    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_lines(tmp_path / "out", lines(), overwrite=True)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("out", "old")]


def test_json_follows_the_selection(capsys):
    selection = ["--skip", "20", "--limit", "21", "--time-scale", "2"]
    assert main(["trace", "trace-round1", "--json", *selection]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["requests"], found["duration_s"]) == (1, 21, 10)


def test_a_description_as_json_needs_no_extra(tmp_path):
    (tmp_path / "log").write_text(FILES["log"])
    # -S hides every installed package.
    command = [sys.executable, "-S", "-m", "patcher", "trace", str(tmp_path / "log"), "--json"]
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True}
    plain = subprocess.run(command, **options)
    assert plain.returncode == 0
    assert "estimated" in plain.stdout
    counted = subprocess.run([*command, "--tokenizer", "any"], **options)
    assert counted.returncode == 2
    assert counted.stderr.endswith('pip install ".[analysis]"\n')
