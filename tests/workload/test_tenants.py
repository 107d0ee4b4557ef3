import json

import pytest

from patcher.cli.main import main
from patcher.errors import UserError
from patcher.lab.report.tenant_text import format_tenants
from patcher.lab.results import RequestResult
from patcher.lab.results.summarise import summarise
from patcher.lab.workload import load_trace
from patcher.lab.workload.native import export_trace
from tests.workload.samples import chat, jsonl, load, logged, mooncake

STREAMS = "poisson:rate=1,prompt=10,output=2,requests="
LITELLM = {"call_type": "acompletion", "startTime": 0, "prompt_tokens": 9, "completion_tokens": 1}


def tenants(trace):
    return [request.tenant for request in trace.requests]


def test_generated_tenants_survive_an_export(tmp_path):
    trace = load_trace(f"{STREAMS}1,tenant=chat+{STREAMS}1,tenant=007+{STREAMS}1")
    export_trace(trace, path := tmp_path / "export")
    assert tenants(trace) == tenants(load_trace(str(path))) == ["chat", "007", None]
    assert json.loads(path.read_text().splitlines()[0])["format"] == 3


@pytest.mark.parametrize(
    "row",
    [
        lambda id_: mooncake(0, 9, []) | {"tenant": id_},
        lambda id_: chat("Hi", tenant_id=id_),
        lambda id_: logged(0, chat("Hi")) | {"headers": {"X-LLM-D-Inference-Fairness-Id": id_}},
        lambda id_: LITELLM | {"metadata": {"user_api_key_team_id": id_}},
    ],
)
def test_a_logs_ids_are_kept_only_where_they_are_named(tmp_path, row):
    text = jsonl(*map(row, ["sk-one", "chat", 7, "sk-one", "", " "]))
    trace = load(tmp_path, text, named_tenants={"chat"}, keep_bodies=True)
    assert tenants(trace) == ["unnamed-1", "chat", "unnamed-2", "unnamed-1", None, None]
    assert "sk-one" not in repr(trace)


def test_a_body_names_a_tenant_only_if_asked(tmp_path):
    text = jsonl(logged(0, chat("Hi", user="a", vllm_xargs={"tenant": "a"})))
    assert tenants(load(tmp_path, text)) == [None]
    assert tenants(load(tmp_path, text, columns={"tenant": "body.user"})) == ["unnamed-1"]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_no_key_is_printed_or_exported(tmp_path, capsys, monkeypatch, options):
    log, export = tmp_path / "log.csv", tmp_path / "export"
    log.write_text("timestamp,prompt_tokens,output_tokens,tenant\n0,9,1,hunter2\n1,9,1,chat\n")
    monkeypatch.setenv("TENANT_WEIGHTS", "chat=3")
    assert main(["trace", str(log), "--export", str(export), *options]) == 0
    for text in ("".join(capsys.readouterr()), export.read_text()):
        assert ("chat" in text, "unnamed-1" in text, "hunter2" in text) == (True, True, False)


@pytest.mark.parametrize("name", ["a\r\nX-Other: b", "\x1b[2J", "a" * 257, "(others)", ["a"]])
def test_a_name_that_is_not_plain_text_is_refused(tmp_path, name):
    header = {"kind": "vllm-prefill trace", "format": 3}
    row = {"arrival_s": 0, "prompt_tokens": 1, "output_tokens": 1, "tenant": name}
    with pytest.raises(UserError, match="line 2: tenant: expected a printable name"):
        load(tmp_path, jsonl(header, row))


def test_a_report_of_ten_thousand_tenants_is_short():
    names = [*map(str, range(10_000)), "<b>", "<b>", None]
    results = [RequestResult("id", 0, 9, tenant=name) for name in names]
    for result in results:
        result.add_tokens(2 if result.tenant == "<b>" else 1)
    summary = summarise(results, "modelled")
    groups = summary["tenants"]
    assert (summary["tenant_count"], len(groups)) == (10_001, 12)
    assert [groups[name]["requests"] for name in ("<b>", "(others)", "(none)")] == [2, 9991, 1]
    table, remark = format_tenants({"stock": summary})
    assert table.splitlines()[2].split() == ["<b>", "stock", "2", "2,000", "2,000", "1.00"]
    assert "of 10,001 tenants" in remark
    assert format_tenants({"stock": summarise(results[-1:], "modelled")}) == []
