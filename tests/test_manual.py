import re
from pathlib import Path

import pytest

from patcher.policy import series as metrics
from patcher.policy.step.reasons import Growth, Reason

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def numbers(text):
    return set(re.findall(r"\d+(?:[.,]\d+)*", text))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, (target, anchor)


def test_the_readmes_figures_stand_in_the_benchmarks():
    section = (ROOT / "README.md").read_text().split("\n## What it gains\n")[1].split("\n## ")[0]
    claimed = numbers(section)
    assert claimed
    assert claimed - numbers((ROOT / "docs/benchmarks.md").read_text()) == set()


def first_column(page, heading):
    table = (ROOT / "docs" / page).read_text().split(f"\n| {heading} |")[1].split("\n\n")[0]
    cells = [row.split("|")[1] for row in table.splitlines()[2:]]
    return sorted(re.findall(r"`(.+?)`", "".join(cells)))


def test_every_series_is_listed_with_its_labels():
    counters = {f"{name}_total": series for name, series in metrics.COUNTERS.items()}
    assert first_column("monitoring.md", "Series") == sorted(
        f"{name}{{{','.join(series.labels)}}}" if series.labels else name
        for name, series in (metrics.GAUGES | counters | metrics.HISTOGRAMS).items()
    )


@pytest.mark.parametrize(
    ("page", "heading", "values"),
    [
        ("monitoring.md", "Reason", Reason),
        ("monitoring.md", "Cause", metrics.FALLBACKS),
        ("adaptive.md", "Reason", Growth),
    ],
)
def test_every_value_of_a_label_is_explained(page, heading, values):
    assert first_column(page, heading) == sorted(values)


def test_every_image_is_shown():
    text = "".join(page.read_text() for page in PAGES)
    assert [path.name for path in ROOT.glob("docs/images/*") if path.name not in text] == []
