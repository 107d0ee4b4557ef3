import re

from patcher.lab.report.comparison import format_comparison
from patcher.lab.report.text import format_share, format_table
from patcher.lab.results import RequestResult, Targets
from patcher.lab.results.summarise import summarise


def test_columns_align_and_text_stays_text():
    table = format_table(["name", "n"], [["日本", "1,000"], ["a\x1b[2J", "2"]])
    assert table.splitlines() == [
        "name          n",
        "--------  -----",
        "日本      1,000",
        "a\\x1b[2J      2",
    ]


def test_a_share_is_never_rounded_to_all_or_none():
    shares = [format_share(share) for share in (0, 0.00001, 0.99999, 1)]
    assert shares == ["0.0%", "0.1%", "99.9%", "100.0%"]


def test_comparison():
    def run(times, ttft_s, **fields):
        results = [
            RequestResult("id", 0, length, first_token_s=ttft_s, finish_s=9, **fields)
            for length in (10, 5000)
        ]
        return summarise(results, times, Targets(ttft_ms=1000))

    text = format_comparison(
        {"stock": run("measured", 2.5), "slots": run("modelled", 0.05, preemptions=1)}
    )
    rows = [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]
    assert rows[0] == ["stock", "slots"]
    assert ["Times are", "measured", "modelled"] in rows
    assert ["TTFT mean, ms", "2,500", "50.0"] in rows
    assert ["Inside targets", "0.0%", "100.0%"] in rows
    assert ["Long prompts, over 2,048 tokens", "1", "1"] in rows
    assert ["Preemptions", "-", "2"] in rows
    assert "cache" not in text
    assert "Targets: TTFT at most 1,000 ms." in text.splitlines()
    assert "TTFT is time to first token" in text and "Score is 1 if" in text
