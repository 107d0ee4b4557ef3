from dataclasses import replace

from patcher.cli.main import main
from patcher.lab.report.html.pages import runs_page
from patcher.lab.results import RequestResult, Targets
from patcher.lab.results.frontier import Point, frontier
from patcher.lab.results.reported import ReportedRun
from patcher.lab.results.summarise import summarise
from patcher.lab.workload import load_trace
from tests.report.pages import Page, in_browser

MARKUP = '</script><!--<img src=x><a href="#x">%{x}</a>&amp;'
TRACE = load_trace("mixed").select(limit=3)


def page_of(runs, times="modelled", trace=TRACE):
    targets = Targets(ttft_ms=1000)
    shown = {name: ReportedRun(summarise(r, times, targets), r) for name, r in runs.items()}
    return runs_page("Run of", trace, shown, targets, [])


def result(name, arrival_s, scheduled_s, *tokens_s, error=None):
    made = RequestResult(name, arrival_s, 10, scheduled_s, error=error)
    for moment in tokens_s:
        made.add_tokens(moment)
    return made


def phases(page):
    shapes = [each for each in page.figures["Timeline"] if each["meta"] == 0 and "name" in each]
    return {each["name"]: each["x"][:2] for each in shapes}


def test_the_timeline_ends_each_phase_where_the_request_did():
    page = Page(page_of({"a": [result("late", 2, 3, 5, 9), result("early", 0, 1, 1.5, 4)]}))
    assert phases(page) == {"wait": [1, 3], "prefill": [1.5, 5], "decode": [4, 9]}
    ttft, itl, _ = page.figures["Latencies"]
    assert (ttft["x"][0], ttft["x"][-1], itl["x"][-1]) == (1500, 3000, 4000)


def test_a_page_opens_with_its_verdict_and_charts_the_queue():
    slow = [result("a", 0, 1, 1.5, 4), result("b", 1, 3, 5, 9)]
    page = Page(page_of({"stock": slow, "ours": [result("a", 0, 0, 1, 4), slow[1]]}))
    first = page.text.partition("modelled times")[2].strip().splitlines()[0]
    assert first == "ours holds 50.0% of requests inside the targets, against 0.0% for stock."
    queue, tokens = page.figures["Queue and KV use"][:2]
    assert (queue["x"], queue["y"]) == ([0, 1, 1.5, 5], [1, 2, 1, 0])
    assert (tokens["x"], tokens["y"]) == ([1, 3, 4, 9], [11, 22, 11, 0])


def test_a_measured_run_has_no_wait_and_shows_its_failures():
    results = [result("a", 0, None, 1, 2), result("b", 3, None, error="HTTP 500")]
    page = Page(page_of({"server": results}, "measured"))
    assert phases(page) == {"wait and prefill": [1, 3], "decode": [2, 3], "failed": [3]}
    assert "measured times" in page.text
    assert "modelled" not in page.text


def test_a_run_without_requests_or_answers_still_has_a_page():
    assert "Timeline" not in Page(page_of({"none": []})).figures
    assert Page(page_of({"all": [result("a", 0, None, error="x")]})).figures["Latencies"] == []


def test_a_very_long_run_is_thinned_and_says_so():
    page = Page(page_of({"a": [result(str(n), n, n, n + 1) for n in range(15_001)]}))
    assert "One request in 2 is drawn" in page.text
    assert max(len(each["x"]) for each in page.figures["Timeline"]) < 7_600


def test_the_frontier_keeps_what_nothing_beats_in_both():
    points = [Point("stock", {}, *pair) for pair in [(5, 5), (9, 1), (6, 5), (1, 9), (9, 9)]]
    assert [(p.ttft_ms, p.itl_ms) for p in frontier(points)] == [(9, 1), (5, 5), (1, 9)]


def test_a_browser_draws_every_figure_and_text_stays_text(tmp_path):
    requests = [r._replace(id=MARKUP + r.id) for r in TRACE.requests]
    results = [result(MARKUP, 0, 1, 2, 3), result("b", 1, None, error=MARKUP)]
    trace = replace(TRACE, name=MARKUP, requests=requests)
    path = tmp_path / "page.html"
    path.write_text(page_of({MARKUP: results, "other": results}, trace=trace))
    written, drawn = Page(path.read_text()), in_browser(path)
    plots = [a for _, a in drawn.elements if "js-plotly-plot" in a.get("class", "")]
    assert len(plots) == len(written.figures) == 6
    # The legends of three figures, and a panel's title.
    assert drawn.text.count(MARKUP) == written.text.count(MARKUP) + 4
    assert not [tag for tag, a in drawn.elements if a.keys() & {"src", "href", "xlink:href"}]


def test_trace_writes_a_page_and_replaces_it_only_if_asked(tmp_path, capsys):
    path = tmp_path / "page.html"
    path.write_text("mine")
    assert main(["trace", "trace-round1", "--html", str(path)]) == 2
    assert (path.read_text(), capsys.readouterr().out) == ("mine", "")
    assert main(["trace", "trace-round1", "--html", str(path), "--force"]) == 0
    rates, prompts = Page(path.read_text()).figures["Arrivals"]
    assert sum(rates["y"]) == len(prompts["y"]) == 120
