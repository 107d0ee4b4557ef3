"""`make bench-server` and `make bench-gpu`, run as the command that they are."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.server.serving import REPOSITORY


def benchmark(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.server", *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--setting", "adaptiv"], "PROFILE is 'adaptiv'"),
        (["--setting", "stock 2048"], "a profile, then any VARIABLE=VALUE"),
        (["--setting", "stock 'A=1"], "No closing quotation"),
        (["--out", REPOSITORY], "give --out a new folder"),
        ([], "found no NVIDIA GPU"),
    ],
)
def test_a_mistake_is_named_before_any_server_starts(arguments, cause, tmp_path):
    done = benchmark("gpu", *arguments, PATH=str(tmp_path))
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.server
@pytest.mark.slow
def test_a_setting_is_served_with_dummy_weights_and_its_results_are_saved(tmp_path):
    out = tmp_path / "out"
    done = benchmark(
        *("cpu", "--dummy-weights", "--runs", 1, "--out", out),
        *("--setting", "adaptive TARGET_ITL_MS=700"),
        *("--traffic", "poisson:rate=9,prompt=40,output=2,requests=2"),
        *("--traffic", "poisson:rate=9,prompt=40,output=2,requests=3"),
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((out / "results.json").read_text())
    summaries = [each["summary"] for each in results["replays"]]
    assert [(each["requests"], each["failed"]) for each in summaries] == [(2, 0), (3, 0)]
    assert "target_itl_ms=700" in (out / "run1-setting1/server.log").read_text()
    assert "vLLM 0.32.0" in results["setup"]["Software"]
    assert (out / "comparison.txt").read_text() in done.stdout
