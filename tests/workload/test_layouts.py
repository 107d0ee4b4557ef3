import json
from pathlib import Path

import pytest

from patcher.cli.main import main
from patcher.errors import UserError
from patcher.lab.workload import load_trace
from patcher.lab.workload.describe import describe
from tests.workload.samples import (
    AZURE_HEADER,
    chat,
    jsonl,
    load,
    logged,
    prompts_of,
    shape,
    shared_lengths,
)

THREE = [(0, 200, 15), (2.5, 3000, 72), (10, 700, 40)]


def case(name, **options):
    return load_trace(str(Path(__file__).parent / "cases" / name), **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("epoch_seconds.jsonl", THREE),
        ("gateway_usage.jsonl", THREE),
        ("litellm_payload.jsonl", THREE),
        ("plain.csv", THREE),
        ("otel_spans.jsonl", THREE),
        ("two_digit_years.csv", [(0, 200, 15), (2, 3000, 72)]),
        ("bench_serve_detailed.json", [(0, 900, 3), (0.5, 12_000, 2), (0.6, 300, 2)]),
    ],
)
def test_recorded_times_and_lengths(name, expected):
    trace = case(name)
    assert shape(trace) == expected
    assert not trace.estimated


def test_bailian():
    trace = case("bailian_seconds.jsonl")
    found = describe(trace)
    assert (found["duration_s"], found["conversations"]["count"], trace.block_tokens) == (60, 2, 16)
    assert [request.session for request in trace.requests] == ["0", "1", "0", "1"]


def test_an_assumed_unit_is_stated_and_can_be_given():
    assert "taken to be in seconds" in case("epoch_seconds.jsonl").notes[0]
    assert "taken to be in milliseconds" in case("guidellm_seconds.jsonl").notes[0]
    given = case("guidellm_seconds.jsonl", time_unit="s")
    assert (given.requests[-1].arrival_s, given.notes) == (10, ())


@pytest.mark.parametrize(
    ("first", "second"),
    [("12/11/23", "13/11/23"), ("23/11/12", "23/11/13"), ("9-Nov-23", "10-Nov-23")],
)
def test_two_digit_years_are_read_so_as_not_to_span_years(tmp_path, first, second):
    trace = load(tmp_path, AZURE_HEADER + f"{first} 23:59:59,1,1\n{second} 0:00:01,1,1\n")
    assert trace.requests[1].arrival_s == 2
    assert "another order would span years" in trace.notes[0]


def test_the_responses_api(tmp_path):
    trace = case("responses_api.jsonl")
    assert [(r.arrival_s, r.output_tokens) for r in trace.requests] == [
        (0, 15),
        (2.5, 72),
        (10, 40),
    ]
    call = {"type": "function_call_output", "output": "x" * 400}
    rows = [
        {"url": "/v1/responses", "body": {"input": "hi"}},
        {"body": {"instructions": "y" * 400, "input": [{"role": "user", "content": "hi"}, call]}},
    ]
    short, long = load(tmp_path, jsonl(*rows)).requests
    assert long.prompt_tokens > short.prompt_tokens + 200


def test_models_are_named_and_share_nothing():
    trace = case("two_models.jsonl")
    assert "'large' (2), 'small' (1)" in trace.notes[0]
    assert shared_lengths(prompts_of(trace)) == [0, trace.requests[0].prompt_tokens, 0]
    large = case("two_models.jsonl", only_model="large")
    assert ([r.output_tokens for r in large.requests], large.notes) == ([15, 40], ())
    with pytest.raises(UserError, match="no model 'big'; it names 'large'"):
        case("two_models.jsonl", only_model="big")


def test_embeddings_are_left_out():
    trace = case("with_embeddings.jsonl")
    assert len(trace.requests) == 2
    assert trace.notes == ("1 row: no generation, such as an embedding, left out",)


def test_recorded_usage_corrects_the_shared_prefixes_too(tmp_path):
    turns = [(chat("a" * 4000), 1300), (chat("a" * 4000, "b" * 400, "c" * 400), 1500)]
    rows = [logged(0, body) | {"usage": {"prompt_tokens": count}} for body, count in turns]
    trace = load(tmp_path, jsonl(*rows))
    assert shape(trace) == [(0, 1300, 20), (0, 1500, 20)]
    assert shared_lengths(prompts_of(trace)) == [1300]


def test_a_body_whose_text_was_cut_is_not_kept_for_replay():
    assert [r.body for r in case("gateway_usage.jsonl", keep_bodies=True).requests] == [None] * 3


def test_each_of_n_answers_is_a_request(tmp_path):
    usage = {"response": json.dumps({"usage": {"prompt_tokens": 900, "completion_tokens": 90}})}
    trace = load(tmp_path, jsonl(logged(0, chat("hi", n=3), "a") | usage))
    assert shape(trace) == [(0, 900, 30)] * 3
    assert shared_lengths(prompts_of(trace)) == [900] * 3


def test_classes_and_targets(tmp_path):
    rows = [
        logged(0, chat("a", service_tier="flex")),
        logged(1, chat("b", vllm_xargs={"target_ttft_ms": 500}, service_tier="auto")),
        logged(2, chat("c")) | {"headers": {"x-slo-tpot-ms": "50"}},
    ]
    requests = load(tmp_path, jsonl(*rows)).requests
    assert [(r.service_tier, r.target_ttft_ms, r.target_itl_ms) for r in requests] == [
        ("flex", None, None),
        (None, 500, None),
        (None, None, 50),
    ]


def test_litellm_calls_that_reached_no_server_are_left_out(tmp_path):
    call = {"call_type": "acompletion", "startTime": 5, "prompt_tokens": 9, "completion_tokens": 2}
    others = [
        {"call_type": "aembedding", "completion_tokens": 0},
        {"cache_hit": True},
        {"prompt_tokens": 0, "completion_tokens": 0},
    ]
    trace = load(
        tmp_path, jsonl(*(call | other for other in others), call | {"messages": "redacted"})
    )
    assert (shape(trace), len(trace.notes)) == ([(0, 9, 2)], 3)


def test_a_request_with_spans_of_two_services_counts_once(tmp_path):
    def span(name, **usage):
        pairs = [{"key": f"gen_ai.usage.{k}", "value": {"intValue": v}} for k, v in usage.items()]
        return {"traceId": "1f", "name": name, "startTimeUnixNano": "7", "attributes": pairs}

    spans = [
        span("POST"),
        span("chat m", input_tokens=9, output_tokens=2),
        span("llm_request", prompt_tokens=9, completion_tokens=2),
    ]
    document = {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
    assert shape(load(tmp_path, json.dumps(document, indent=2))) == [(0, 9, 2)]


@pytest.mark.parametrize(
    "text",
    [
        "At;n.In;Made\n5;200;15\n2505;3000;72\n10005;700;40\n",
        jsonl(*({"at": t * 1000, "n": {"in": a}, "made": b} for t, a, b in THREE)),
    ],
)
def test_columns_name_any_other_layout(tmp_path, capsys, text):
    (tmp_path / "log").write_text(text)
    command = ["trace", str(tmp_path / "log"), "--json", "--time-unit", "ms", "--columns"]
    assert main([*command, "arrival=at,prompt_tokens=n.in,output_tokens=made"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["duration_s"], found["prompt_tokens"]["max"], found["notes"]) == (10, 3000, [])
    assert main([*command, "arrival=when,prompt_tokens=n.in,output_tokens=made"]) == 2
    assert "when" in capsys.readouterr().err
    assert main([*command, "time=at"]) == 2
    assert "'time' is not one of arrival" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        '# TYPE vllm:prompt_tokens_total counter\nvllm:prompt_tokens_total{engine="0"} 9.0\n',
        "INFO 12-25 10:00:00 [utils.py:233] non-default args: {'model': 'm'}\n",
        'INFO:     127.0.0.1:5 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n',
        '{"level": "INFO", "message": "Avg prompt throughput: 5.0 tokens/s"}\n',
    ],
)
def test_a_file_without_a_trace_is_pointed_to_the_recorder(tmp_path, text):
    with pytest.raises(UserError, match="RECORD_TRACE"):
        load(tmp_path, text)


def test_a_folder_of_rotated_logs_is_one_trace(tmp_path):
    (tmp_path / "1.csv").write_text(AZURE_HEADER + "0,200,15\n2.5,3000,72\n")
    (tmp_path / "2.csv.1").write_text(AZURE_HEADER + "10,700,40\n")
    (tmp_path / "README.md").write_text("About these")
    trace = load_trace(str(tmp_path))
    assert shape(trace) == THREE
    assert "README.md" in trace.notes[-1]
    (tmp_path / "3.jsonl").write_text(jsonl(chat("hi")))
    with pytest.raises(UserError, match=r"3\.jsonl, line 1: it cannot be joined to '1\.csv'"):
        load_trace(str(tmp_path))


def test_a_workload_from_a_rate_and_lengths():
    chat_stream = "poisson:rate=2,prompt=200-600,output=20,shared=150,requests=1000"
    trace = load_trace(f"{chat_stream}+rate=9,prompt=7,output=1-3,requests=5,service_tier=flex")
    chats = [r for r in trace.requests if r.service_tier is None]
    assert (len(chats), len(trace.requests), trace.synthetic) == (1000, 1005, True)
    assert chats[-1].arrival_s == pytest.approx(500, rel=0.1)
    assert 200 <= min(r.prompt_tokens for r in chats) < max(r.prompt_tokens for r in chats) <= 600
    assert describe(trace)["reusable_prefix"]["tokens"]["p50"] == 150


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("rate=0,prompt=5,output=5", "rate: expected"),
        ("rate=1,prompt=5", "output: expected"),
        ("rate=1,prompt=9-5,output=5", "shorter length first"),
        ("rate=1,input=5,output=5", "not 'input=5'"),
        ("rate=1,prompt=5,output=5,shared=6", "cannot exceed the shortest"),
        ("rate=1,prompt=5,output=5,requests=1e9", "1 to 1,000,000"),
    ],
)
def test_a_bad_recipe(recipe, message):
    with pytest.raises(UserError, match=message):
        load_trace(f"poisson:{recipe}")


@pytest.mark.parametrize(
    ("true", "false", "missing"), [("True", "False", "None"), ("t", "f", ""), ("1", "0", "NULL")]
)
def test_a_gateways_cache_hits_are_left_out_however_they_are_spelt(tmp_path, true, false, missing):
    text = (Path(__file__).parent / "cases/spend_log.csv").read_text()
    path = tmp_path / "log.csv"
    path.write_text(text.replace("True", true).replace("False", false).replace("None", missing))
    trace = load_trace(str(path))
    assert [request.prompt_tokens for request in trace.requests] == [1200, 640, 2210]
    assert "2 rows: answered from the gateway's cache, left out" in trace.notes
    path.write_text(text.replace("True", "maybe"))
    with pytest.raises(UserError, match="line 4: cache_hit: expected true or false, found 'maybe'"):
        load_trace(str(path))


def test_a_missing_label_that_is_spelt_as_text_is_no_label(tmp_path):
    path = tmp_path / "log.csv"
    header = "timestamp,prompt_tokens,completion_tokens,session_id,tenant,service_tier"
    path.write_text(f"{header}\n0.5,10,5,None,NULL,nan\n1.5,10,5,None,NULL,nan\n")
    labels = {(r.session, r.tenant, r.service_tier) for r in load_trace(str(path)).requests}
    assert labels == {(None, None, None)}
