import json
import random
from pathlib import Path

import pytest

from patcher.cli.main import main
from patcher.lab.report.comparison import format_comparison
from patcher.lab.results import RequestResult, Targets
from patcher.lab.results.differences import differences
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.saved import per_request
from patcher.lab.results.summarise import summarise
from tests.recording.samples import row, write
from tests.report.pages import Page

OLD = str(Path(__file__).with_name("saved_887602f") / "simulate.json")


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        code = main(["compare", *map(str, arguments)])
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out if code == 0 else (code, err)

    return run


def verdicts(report):
    return {(d["group"], d["metric"], d["statistic"]): d["verdict"] for d in report["differences"]}


def recording(folder, short_s, long_s, seed, count=120, **header):
    rng = random.Random(seed)
    kinds = [(5000, long_s) if n % 4 == 0 else (100 + n, short_s) for n in range(count)]
    rows = [
        row(n, prompt, ttft_s * rng.uniform(0.7, 1.3), 0.02 * rng.uniform(0.9, 1.1))
        for n, (prompt, ttft_s) in enumerate(kinds)
    ]
    return write(folder, rows, **header)


def queue(seed, count=600):
    """Waits at one server that is 70% busy, so that neighbours are much alike."""
    rng, now, free, results = random.Random(seed), 0.0, 0.0, []
    for _ in range(count):
        now += rng.expovariate(0.7)
        free = max(free, now) + rng.expovariate(1)
        results.append(RequestResult("id", now, rng.randint(1, 2000), None, free, free))
    return ReportedRun(summarise(results, "measured"), results)


def test_short_and_long_prompts_are_judged_apart(tmp_path, compare):
    a = recording(tmp_path / "a", 2, 3, seed=0)
    b = recording(tmp_path / "b", 0.2, 4, seed=1, knobs={"prefill_policy": "adaptive"})
    report = compare(a, b, "--ttft-ms", "1000", "--json", "--html", tmp_path / "page.html")
    found = verdicts(report)
    assert report["paired"] and found["short", "ttft_ms", "p90"] == "better"
    assert found["all", "inside_targets", "mean"] == "better"
    assert found["long", "ttft_ms", "mean"] == "worse"
    assert found["all", "tpot_ms", "mean"] == "no clear difference"
    page = Page((tmp_path / "page.html").read_text())
    assert page.text.partition("measured times")[2].strip().startswith(report["verdict"][0])
    assert "Queue and KV use" in page.figures
    assert compare(a, b).startswith("B is better for all requests: TTFT mean -")


def test_two_runs_of_one_setting_show_no_clear_difference(tmp_path, compare):
    a, b = recording(tmp_path / "a", 2, 3, seed=0), recording(tmp_path / "b", 2, 3, 1, count=99)
    assert compare(a, b).splitlines()[1] == "No clear difference between A and B."


def test_no_setting_gets_the_credit_if_both_had_the_same(tmp_path, compare):
    text = compare(recording(tmp_path / "a", 2, 3, seed=0), recording(tmp_path / "b", 1, 2, seed=1))
    assert text.startswith("A and B had the same settings") and "B differs for all" in text
    assert "better" not in text and "may not be the cause" in text


def test_a_group_too_small_to_judge_is_not_passed_over(tmp_path, compare):
    a, b = recording(tmp_path / "a", 2, 3, 0, count=16), recording(tmp_path / "b", 1, 6, 0, 16)
    assert "to judge long prompts, whose mean TTFT changed by +100%" in compare(a, b)


def test_the_interval_allows_for_requests_that_queue_together():
    """Treating requests as independent would call many more of these pairs different."""
    runs = [queue(seed) for seed in range(40)]
    means = [differences(a, b, None)[0] for a, b in zip(runs[::2], runs[1::2], strict=True)]
    assert sum(each.verdict == "no clear difference" for each in means) >= 17


def test_a_saved_result_is_judged_by_its_own_targets_or_by_new_ones(tmp_path, compare):
    results = [
        RequestResult(str(n), n, 100, None, n + 0.5, n + 1, output_tokens=3) for n in range(9)
    ]
    summary = summarise(results, "modelled", Targets(ttft_ms=600))
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(summary | {"per_request": per_request(results)}), "utf-16")
    slow = write(tmp_path / "slow", [row(2 * n, 100, 0.7) for n in range(9)])
    report = compare(saved, slow, "--json")
    assert [run["inside_targets"] for run in report["runs"]] == [1, 0]
    assert "request rate is 0.50 times" in report["notes"][-1]
    assert compare(saved, slow, "--ttft-ms", "400", "--json")["runs"][0]["inside_targets"] == 0


def test_a_result_of_the_last_release_opens_without_intervals(tmp_path, compare):
    stock, other = json.loads(Path(OLD).read_text())["runs"]
    names = f"{OLD}#stock", f"{OLD}#{other['name']}"
    report = compare(*names, "--json", "--html", tmp_path / "page.html")
    assert set(verdicts(report).values()) == {"no interval"}
    assert report["runs"][1]["all"].items() >= other["all"].items()
    assert "TTFT p90" in format_comparison({"stock": stock})
    assert "choose one run" in compare(OLD, OLD)[1]
    assert "saved without each request's times" in compare(*names, "--ttft-ms", "9")[1]


@pytest.mark.parametrize(
    "text",
    ["", "[1]", '{"format": 2}', '{"format": 1}', '{"format": 1, "all": 3}', "{" * 9999],
    ids=range(6),
)
def test_a_file_that_is_no_result_is_named(tmp_path, compare, text):
    (tmp_path / "file").write_text(text)
    code, message = compare(tmp_path / "file", f"{OLD}#stock")
    assert code == 2 and "file is neither a recording nor" in message
