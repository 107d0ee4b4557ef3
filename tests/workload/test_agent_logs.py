"""Logs are counted, and share prefixes, as vLLM would count and share their requests."""

import json
from pathlib import Path

import pytest

from patcher.cli.main import main
from patcher.lab.workload import load_trace
from patcher.lab.workload.describe import describe
from patcher.lab.workload.readers.chats import ChatReader
from tests.workload.samples import chat, jsonl, load, mooncake, prompts_of, shape, shared_lengths

CASES = Path(__file__).with_name("cases")
TEXT = "word " * 80
CACHED = {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}


def case(name):
    return load_trace(str(CASES / f"{name}.jsonl"))


def reusable(trace):
    return describe(trace)["reusable_prefix"]["share"]


def test_anthropic_usage():
    assert shape(case("messages_usage")) == [(0, 38_009, 120), (6, 40_007, 85), (15, 41_512, 240)]


def reasoned(count, total):
    return {"completion_tokens_details": {"reasoning_tokens": count}, "total_tokens": total}


@pytest.mark.parametrize(
    ("usage", "lengths"),
    [
        ({"input_tokens": 100, "output_tokens": 9} | CACHED, (190, 9)),
        ({"input_tokens": 0, "output_tokens": 9} | CACHED, (90, 9)),
        ({"inputTokens": 100, "outputTokens": 9, "cacheWriteInputTokens": 5}, (105, 9)),
        ({"prompt_tokens": 100, "completion_tokens": 9} | CACHED, (100, 9)),  # LiteLLM.
        ({"prompt_tokens": 10, "completion_tokens": 9} | CACHED, (100, 9)),
        (
            {
                "input_tokens": 100,
                "output_tokens": 9,
                "input_tokens_details": {"cached_tokens": 64},
            },
            (100, 9),
        ),
        ({"prompt_tokens": 100, "completion_tokens": 9} | reasoned(5, 109), (100, 9)),
        ({"prompt_tokens": 100, "completion_tokens": 9} | reasoned(5, 114), (100, 14)),  # xAI.
        ({"prompt_tokens": 100, "completion_tokens": 0} | reasoned(5, None), (100, 5)),
    ],
)
def test_usage_that_counts_cached_or_reasoning_tokens_apart(tmp_path, usage, lengths):
    rows = [usage, {"usage": usage}, chat(TEXT) | {"response": json.dumps({"usage": usage})}]
    for row in rows:
        assert shape(load(tmp_path, jsonl(row))) == [(0, *lengths)]


def test_cached_tokens_are_found_in_a_table_and_beside_a_named_column(tmp_path):
    table = "timestamp,input_tokens,output_tokens,Cache read input tokens\n0,10,9,90\n1,10,9,\n"
    assert shape(load(tmp_path, table)) == [(0, 100, 9), (1, 10, 9)]
    table = table.replace(",", ";").replace("90", "1.090")
    assert shape(load(tmp_path, table)) == [(0, 1100, 9), (1, 10, 9)]
    row = {"message": {"input_tokens": 10, "output_tokens": 9} | CACHED}
    columns = {"prompt_tokens": "message.input_tokens", "output_tokens": "message.output_tokens"}
    assert shape(load(tmp_path, jsonl(row), columns=columns)) == [(0, 100, 9)]


def test_a_span_has_its_cached_tokens_inside_and_an_agents_span_is_no_request(tmp_path):
    def span(operation, prompt):
        counts = {"input_tokens": prompt, "output_tokens": 9, "cache_read.input_tokens": 60}
        pairs = [{"key": f"gen_ai.usage.{k}", "value": {"intValue": v}} for k, v in counts.items()]
        pairs.append({"key": "gen_ai.operation.name", "value": {"stringValue": operation}})
        return {"startTimeUnixNano": "7", "attributes": pairs}

    spans = [span("chat", 100), span("invoke_agent", 900)]
    text = jsonl({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})
    assert shape(load(tmp_path, text)) == [(0, 100, 9)]


def test_an_anthropic_body():
    trace = case("messages_body")
    assert (trace.requests[0].prompt_tokens, trace.notes) == (pytest.approx(1550, rel=0.03), ())


def test_an_anthropic_body_reads_as_the_chat_that_vllm_makes_of_it():
    schema, marker = {"type": "object"}, {"cache_control": {"type": "ephemeral"}}
    answer = [
        {"type": "thinking", "thinking": "Look first."},
        {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"text": "ok"} | marker]}
    anthropic = chat("Go", answer, [result, {"text": "Next"}]) | {
        "system": [{"text": "x-anthropic-billing-header: cch=1f"}, {"text": "Be brief."}],
        "tools": [{"name": "read", "description": "Reads", "input_schema": schema} | marker],
    }
    call = {"name": "read", "arguments": '{"path": "a"}'}
    tool = {"name": "read", "description": "Reads", "parameters": schema}
    openai = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go"},
            {
                "role": "assistant",
                "reasoning": "Look first.",
                "tool_calls": [{"id": "1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
            {"role": "user", "content": "Next"},
        ],
        "tools": [{"type": "function", "function": tool}],
    }
    theirs, ours = ChatReader(anthropic), ChatReader(openai)
    assert theirs.read() == ours.read()
    assert (theirs.is_translated, ours.is_translated) == (True, False)


def test_litellms_anthropic_calls_share_their_prefixes(tmp_path):
    call = {"call_type": "anthropic_messages", "startTime": 0, "completion_tokens": 9}
    text = jsonl(*[call | chat(TEXT, prompt_tokens=200)] * 2)
    trace = load(tmp_path, text, keep_bodies=True)
    assert (reusable(trace), trace.requests[0].body) == (0.5, None)


def test_counting_tokens_is_no_generation(tmp_path):
    rows = [
        {"url": f"/v1/messages{end}?beta=true", "body": chat("a")} for end in ("", "/count_tokens")
    ]
    assert len(load(tmp_path, jsonl(*rows)).requests) == 1


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (chat([{"type": "input_audio", "input_audio": {}}]), "a part of type 'input_audio'"),
        (chat([{"type": "tool_result", "content": [{"type": "image"}]}]), "a part of type 'image'"),
        (
            {"input": "a", "max_output_tokens": 1, "previous_response_id": "r"},
            "previous_response_id",
        ),
    ],
)
def test_what_is_not_counted_is_named(tmp_path, body, named):
    trace = load(tmp_path, jsonl({"timestamp_ms": 0, "body": body}))
    assert trace.notes == (f"1 row: {named}, whose tokens are not counted",)


def test_salts_and_scoring_leave_nothing_to_reuse():
    for name in ("cache_salt", "prompt_logprobs"):
        assert reusable(case(name)) == 0
        assert describe(case(name), kv_tokens=10_000)["working_set"] is None


@pytest.mark.parametrize(
    "row",
    [
        lambda value: chat(TEXT, cache_salt=value),
        lambda value: chat(TEXT, model=value),  # A LoRA adapter too.
        lambda value: mooncake(0, 512, [1]) | {"cache_salt": value},
        lambda value: chat([{"type": "image_url", "image_url": {"url": value}}, {"text": TEXT}]),
        lambda value: chat(TEXT, documents=[{"text": value}]),
        lambda value: {"input": TEXT, "store": True, "model": "m", "previous_response_id": value},
    ],
)
def test_only_equal_values_share(tmp_path, row):
    prompts = prompts_of(load(tmp_path, jsonl(row("a"), row("a"), row("b"))))
    same, other, _ = shared_lengths(prompts)
    assert (same, other < 8) == (len(prompts[0]), True)


@pytest.mark.parametrize(
    ("body", "is_scored"),
    [
        ({"prompt": TEXT, "prompt_logprobs": 0}, True),
        ({"prompt": TEXT, "echo": True, "logprobs": 0}, True),
        ({"prompt": TEXT, "echo": True, "prompt_logprobs": None}, False),
        ({"prompt": TEXT, "logprobs": 5}, False),
        (chat(TEXT, echo=True), True),
    ],
)
def test_scoring_fills_the_cache_and_never_reads_it(tmp_path, body, is_scored):
    trace = load(tmp_path, jsonl(body, body, body | {"echo": False, "prompt_logprobs": None}))
    assert [r.prompt_logprobs for r in trace.requests] == [is_scored, is_scored, False]
    assert reusable(trace) == pytest.approx(1 / 3 if is_scored else 2 / 3, abs=1e-6)


@pytest.mark.parametrize("name", ["cache_salt", "prompt_logprobs"])
def test_an_export_shares_as_little_and_has_no_salt(tmp_path, capsys, name):
    export = tmp_path / "export"
    assert main(["trace", str(CASES / f"{name}.jsonl"), "--export", str(export)]) == 0
    assert "salt-" not in "".join([*capsys.readouterr(), export.read_text()])
    assert reusable(load_trace(str(export))) == 0


def test_each_prompt_of_a_list_is_a_request(tmp_path):
    assert shape(case("prompt_list")) == [(0, 4, 16), (0, 4, 16), (0, 3, 16)]
    usage = {"prompt_tokens": 8, "completion_tokens": 40}
    body = {"request_id": "a", "prompt": [[1, 2, 3, 4, 5], [1, 2, 9]], "n": 2, "usage": usage}
    trace = load(tmp_path, jsonl(body), keep_bodies=True)
    assert shape(trace) == [(0, 5, 10)] * 2 + [(0, 3, 10)] * 2
    assert shared_lengths(prompts_of(trace)) == [5, 2, 2, 2, 2, 3]
    assert [r.id for r in trace.requests] == ["a", "a-n1", "a-n2", "a-n3"]
    assert json.loads(trace.requests[-1].body)["prompt"] == [1, 2, 9]


def test_a_truncated_prompt_loses_its_start(tmp_path):
    rows = [{"prompt": [1, 2, 3, end], "truncate_prompt_tokens": 2} for end in (4, 5)]
    trace = load(tmp_path, jsonl(*rows))
    assert (shape(trace), shared_lengths(prompts_of(trace))) == ([(0, 2, 256)] * 2, [1])
