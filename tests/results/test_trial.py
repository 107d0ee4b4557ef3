"""`compare` on made-up trials whose truth is known."""

import json
import random
import re

import numpy as np
import pytest

from patcher.cli.main import main
from patcher.lab.results.trial import conclude
from patcher.lab.results.trial_evidence import KEPT_UP, LOAD, LOST_CACHE, Figure
from patcher.policy.recorder.layout import gap_bin
from tests.recording.samples import row, write
from tests.report.pages import Page, in_browser

START = 1_800_000_000 // 64 * 64
KNOBS = {"prefill_policy": "adaptive", "target_ttft_ms": 1000}


def records(pairs=20, short=1.0, long=1.0, noise=0.1, seed=0, **fields):
    """The policy multiplies the TTFT of short and long prompts by these."""
    rng = random.Random(seed)
    yield {"trial": "started", "at": START, "minutes": 30}
    for pair in range(pairs):
        for at, is_stock in zip((0, 32), rng.sample((True, False), 2), strict=True):
            start, load = START + 64 * pair + at, rng.lognormvariate(0, noise)
            for second in range(32):
                prompt, ttft_s, factor = (5000, 2, long) if second % 4 == 0 else (100, 0.5, short)
                ttft_s *= load * (1 if is_stock else factor)
                own = {name: value(second) for name, value in fields.items()}
                yield row(start + second + 0.5, prompt, ttft_s, 0.02, **own)
            yield {"stock": is_stock, "at": start, "seconds": 32, "gaps": [(gap_bin(0.02), 16)]}


@pytest.fixture
def compare(tmp_path, capsys):
    def run(made, *arguments):
        folder = write(tmp_path / "trace", made, knobs=KNOBS)
        assert main(["compare", str(folder), *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else " ".join(out.split())

    return run


@pytest.mark.parametrize(
    ("truth", "start", "payer"),
    [
        (
            {"short": 0.4},
            "Better than stock vLLM: with adaptive, the mean time to first token is 2",
            "no loss",
        ),
        ({"long": 2}, "Worse than stock", "all requests and long prompts."),
        ({"short": 0.3, "long": 1.6}, "Mixed", "long prompts."),
    ],
)
def test_the_verdict_says_who_pays(compare, truth, start, payer):
    text = compare(records(**truth))
    assert text.startswith(start) and payer in text.partition("Who pays: ")[2][:40]
    assert "Next: " in text and "still runs" in text


def test_the_text_and_the_page_say_what_was_tried_and_when(compare, tmp_path):
    text = compare(records(short=0.4), "--html", path := tmp_path / "page.html")
    for fact in (
        "Model: a model, on vLLM 0.35.0.",
        "Settings: PREFILL_POLICY=adaptive TARGET_TTFT_MS=1000.",
        "Dates: 2027-01-15 08:00 UTC to 2027-01-15 08:21 UTC.",
    ):
        assert fact in text and f"<p>{fact}</p>" in path.read_text()
    assert "every true ratio lies in its interval" in text


def test_the_figures_are_those_of_the_blocks_middles(compare):
    report = compare(records(short=0.4, noise=0), "--json")
    figures = {(f["group"], f["metric"], f["statistic"]): f for f in report["figures"]}
    short = figures["short", "ttft_ms", "mean"]
    assert (short["stock"], short["policy"]) == pytest.approx((500, 200))
    assert short["interval"][0] < 0.4 < short["interval"][1] < 0.42
    assert figures["all", "itl_ms", "p99"]["stock"] == pytest.approx(20, rel=0.011)
    assert figures["all", "requests_per_s", "mean"]["policy"] == 1
    assert figures["all", "inside_targets", "mean"]["stock"] == 0.75
    assert [block["requests"] for block in report["blocks"]] == [16] * 40


def test_the_time_still_needed_is_about_right(compare, tmp_path):
    early = compare(records(6, short=0.7, noise=0.15), "--json")
    assert early["outcome"] == "too early" and 3 <= early["more_minutes"] <= 40
    assert compare(records(6 + 2 * early["more_minutes"], short=0.7, noise=0.15)).startswith("Bet")


@pytest.mark.parametrize("pairs", [0, 1, 2])
def test_a_trial_that_has_just_begun_is_too_early(compare, tmp_path, pairs):
    made = [*records(pairs, short=0.1), row(START - 1)]
    text = compare(made, "--html", tmp_path / "page.html")
    assert text.startswith("Too early to say") and "lies in its interval" not in text
    assert re.search(r"let the trial run, and look again in \d+ minutes", text)


def test_a_trial_that_ended_too_early_says_how_long_the_next_must_be(compare):
    ended = {"trial": "its time was up", "at": START + 64 * 6, "minutes": 6}
    report = compare([*records(6, short=0.7, noise=0.15), ended], "--json")
    assert f"Run another with TRIAL_MINUTES={report['more_minutes']} " in report["verdict"][1]


def test_arms_that_are_alike_are_called_so(compare):
    assert compare(records(noise=0.01)).startswith("No difference")


def test_waits_that_outlast_a_block_get_no_verdict(compare):
    report = compare(records(short=0.1, long=20), "--json")
    assert report["outcome"] == "contaminated" and report["verdict"][0].startswith("No verdict")
    assert not any(figure["interval"] or figure["verdict"] for figure in report["figures"])


@pytest.mark.parametrize(
    ("slow", "advice"),
    [
        # Blocks of 32 s already last six mean request times, so a longer trial would keep them.
        (1, "at least 20% less load"),
        # The mean request takes 7 s, so a block needs 64 s, and a trial 32 of those.
        (3, "TRIAL_MINUTES=35 or more"),
    ],
)
def test_slow_requests_call_for_a_longer_trial_only_if_that_would_help(compare, slow, advice):
    arrivals_s = [START + 32 * block + 16 + n for block in range(40) for n in range(slow)]
    text = compare([*records(), *(row(arrival_s, ttft_s=40) for arrival_s in arrivals_s)])
    assert "still queued" in text and advice in text


def test_an_overload_calls_for_as_much_less_load_as_the_server_fell_behind(compare):
    """It gets through half of what arrives, so 40% of the traffic is 80% of its capacity."""
    blocks = [record for record in records() if "arrival" not in record]
    text = compare([*blocks, *(row(START + n + 0.5, 100, ttft_s=n + 0.1) for n in range(1280))])
    assert "was overloaded" in text and "at least 60% less load" in text


def test_an_engine_that_took_no_part_voids_those_pairs(compare, tmp_path):
    write(tmp_path / "trace", [row(START + 64 * n + 10) for n in range(3)], engine="other")
    report = compare(records(), "--json")
    assert report["pairs"] == 17 and any("without switching: 3" in note for note in report["notes"])


def test_a_recording_without_a_trial_says_what_to_do(tmp_path, capsys):
    assert main(["compare", str(write(tmp_path, [row(0)]))]) == 2
    assert "holds no trial" in capsys.readouterr().err


def test_looking_after_every_pair_makes_few_false_verdicts():
    rng, false = np.random.default_rng(0), 0
    for _ in range(40):
        sums = means(rng.lognormal(0, 0.5, (30, 2)))
        cells = {Figure("all", "ttft_ms"): sums, KEPT_UP: np.ones((30, 2, 2))}
        looks = (conclude({f: c[:n] for f, c in cells.items()}) for n in range(3, 31, 3))
        false += any(look.verdict != "too early" for look in looks)
    assert false <= 2


def means(values):
    return np.stack([values, np.ones_like(values)], axis=-1)


def test_a_gain_shows_through_bursts_that_fell_on_one_arm():
    rng, ttft = np.random.default_rng(1), Figure("all", "ttft_ms")
    loads = rng.lognormal(0, 1, (30, 2))
    times = loads * [1, 0.7] * rng.lognormal(0, 0.1, (30, 2))
    cells = {ttft: means(times), KEPT_UP: np.ones((30, 2, 2))}
    assert conclude(cells).verdict == "too early"
    [adjusted] = conclude(cells | {LOAD: means(loads)}).estimates
    assert adjusted.interval[0] < 0.7 < adjusted.interval[1] < 0.9


@pytest.mark.parametrize(("check", "arms"), [(KEPT_UP, [1.1, 0.9]), (LOST_CACHE, [0.8, 0.1])])
def test_a_backlog_or_a_cache_that_is_handed_over_gets_no_verdict(check, arms):
    even = np.ones((30, 2))
    cells = {Figure("all", "ttft_ms"): means(even * [2, 1]), KEPT_UP: means(even)}
    assert conclude(cells).verdict == "better"
    assert list(conclude(cells | {check: means(even * arms)}).contamination) == [check]


def test_the_page_draws_the_blocks_and_the_intervals_and_names_stay_text(compare, tmp_path):
    name, path = "<b>a</b>", tmp_path / "page.html"
    text = compare(records(short=0.4, tenant=lambda n: "b" if n % 4 == 0 else name), "--html", path)
    assert f"Tenant {name} mean TTFT, ms" in text
    figures = Page(path.read_text()).figures
    assert [len(arm["x"]) for arm in figures["Blocks"]] == [20, 20]
    page = in_browser(path)
    classes = [attributes.get("class") for _, attributes in page.elements]
    assert classes.count("xerror") == len(figures["Ratios to stock"]) > 10
    assert f"mean TTFT of tenant {name}" in page.text
