import gzip

import pytest

from patcher.errors import UserError
from patcher.lab.workload import load_trace
from patcher.lab.workload.limits import MAX_LINE_CHARACTERS, MAX_TOKENS
from tests.workload.samples import AZURE_HEADER, chat, jsonl, load, logged, mooncake

CSV = AZURE_HEADER + "2024-01-01 00:00:00,10,5\n\n"
MOONCAKE = jsonl(mooncake(0, 600, [0, 1]))
LOG = jsonl(logged(0, chat("hi")))
EXPORT = jsonl({"kind": "vllm-prefill trace", "format": 1})
EXPORT_ROW = {"arrival_s": 0, "prompt_tokens": 9, "output_tokens": 1}

CASES = [
    (CSV + "2024-01-01 00:00:01,ten,5", "line 4: ContextTokens: expected a whole number"),
    (CSV + "2024-01-01 00:00:01,-1,5", "line 4: ContextTokens: expected at least 1"),
    (CSV + "2024-01-01 00:00:01,1.234,5", "line 4: ContextTokens: '1.234' may be a fraction"),
    (CSV + "2024-01-01 00:00:01,10", "line 4: GeneratedTokens: expected a whole number"),
    (CSV + "2024-01-01 00:00:01,1,234,5", "line 4: 4 cells, but the header has 3"),
    (CSV + "2024-13-45 00:00:01,10,5", "line 4: TIMESTAMP: expected a number or a date"),
    (CSV + "12,10,5", "line 4: TIMESTAMP: found '12', but earlier rows have dates"),
    (CSV + '"3,10,5\n4,10,5\n5,10,5', "line 4: a quote is not closed"),
    (AZURE_HEADER + "01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1", "line 2: TIMESTAMP: '01/02"),
    (AZURE_HEADER + '"1,234",1,1', "line 2: TIMESTAMP: the comma"),
    (AZURE_HEADER + "45246.76,1,1", "spreadsheet's count of days"),
    ("timestamp,input_tokens,output_tokens\n0,,5", "line 2: input_tokens: expected a whole"),
    (AZURE_HEADER, "holds no requests"),
    ("TIMESTAMP,ContextTokens\n1,2\n", "line 1: the header has no GeneratedTokens column"),
    ("\n\n", "the file is empty"),
    ("time,in,out\n1,2,3\n", "not a trace"),
    (b"PK\x03\x04", "a zip archive"),
    (gzip.compress(MOONCAKE.encode() * 100)[:-12], "damaged or cut short"),
    ('{"a": 1}', "line 1: found none of the fields"),
    ("[\n" + MOONCAKE + "]", "line 1: found a JSON array"),
    (MOONCAKE[5:] + MOONCAKE, "line 1: expected one JSON object"),
    (MOONCAKE + MOONCAKE[:30], "line 2: expected one JSON object"),
    (MOONCAKE + '{"a":' * 100_000, "line 2: expected one JSON object"),
    (MOONCAKE + jsonl(mooncake(float("nan"), 1, [])), "line 2: timestamp: expected"),
    (MOONCAKE + jsonl(mooncake(0, True, [])), "line 2: input_length: expected a whole"),
    (MOONCAKE + jsonl(mooncake(0, MAX_TOKENS + 1, [])), "line 2: input_length: 2097153 is over"),
    (MOONCAKE + jsonl(mooncake(0, 9, [None])), "line 2: hash_ids: expected whole numbers"),
    (MOONCAKE + jsonl(mooncake(0, 9000, [5])), "line 2: hash_ids: no block size fits"),
    (LOG + jsonl({"timestamp_ms": 1}), "line 2: body: missing"),
    (LOG + jsonl({"body": chat("hi")}), "line 2: timestamp_ms: expected"),
    (jsonl(chat("hi")) + LOG, "line 1: timestamp_ms: missing, though line 2 of trace has"),
    (AZURE_HEADER + ",1,1\n5,1,1", "line 2: TIMESTAMP: missing, though line 3"),
    (
        f"```\n{LOG}```",
        "line 3: expected one JSON object on each line, but this one starts with '```'",
    ),
    (
        LOG + "\x1a",
        "line 2: expected one JSON object on each line, but this one starts with '\\x1a'",
    ),
    (jsonl({"prompt": ["a"] * 17, "n": 1024}), "line 1: prompt: its prompts times n are over"),
    (LOG + jsonl(logged(1, chat(7))), "line 2: messages[0].content: expected text"),
    (LOG + jsonl(logged(1, chat("a", max_tokens="\x1b[2J"))), "max_tokens: expected a whole"),
    (LOG + jsonl(logged(1, {"prompt": ["a", 5]})), "line 2: prompt: expected text"),
    (LOG.encode().replace(b"hi", b"\xe9"), "line 1: the text is not UTF-8"),
    (jsonl({"kind": "vllm-prefill trace", "format": 4}), "this release reads 1 to 3, not 4"),
    (EXPORT + jsonl(EXPORT_ROW | {"session": "s", "after": ["x"]}), "line 2: after: expected ids"),
    (LOG + jsonl(logged(1, chat("a", n=10**6))), "line 2: n: expected 1 to 1,024"),
    (jsonl(chat("a", vllm_xargs={"target_ttft_ms": "soon"})), "target_ttft_ms: expected a number"),
    (AZURE_HEADER + "11/16/2023 10:00 CST,1,1", "line 2: TIMESTAMP: expected a number or a date"),
    (AZURE_HEADER + "10:00:01,1,1", "line 2: TIMESTAMP: expected a number or a date"),
    (AZURE_HEADER + "13/11/2023 1:00,1,1\n11/14/2023 1:00,1,1", "line 3: TIMESTAMP: expected"),
    (jsonl({"num_prompts": 3, "completed": 3}), "--save-detailed"),
    (jsonl({"resourceSpans": [7]}), "line 1: resource_spans: expected a list of objects"),
    (jsonl({"block_size": 64, "requests": [{"t": -1}]}), "line 1: t: expected a number"),
    (EXPORT + jsonl(EXPORT_ROW | {"segments": [[1, 5], [2, 4]]}), "line 2: segments: the end 4"),
]


@pytest.mark.parametrize(("content", "message"), CASES, ids=[message for _, message in CASES])
def test_the_error_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(UserError) as error:
        load(tmp_path, content)
    assert str(error.value).startswith(str(tmp_path / "trace"))
    assert message in str(error.value)
    assert str(error.value).isprintable()


def test_a_line_past_the_limit(tmp_path):
    content = gzip.compress(LOG.encode() + b"x" * (MAX_LINE_CHARACTERS + 1), compresslevel=1)
    with pytest.raises(UserError, match="line 2: over the limit of 16,777,216 characters"):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("start", "filler"), [("", "\n"), (LOG, " \n"), (CSV, ",,\n"), (CSV, AZURE_HEADER)]
)
def test_empty_lines_past_the_limit(tmp_path, monkeypatch, start, filler):
    monkeypatch.setattr("patcher.lab.workload.readers.lines.MAX_EMPTY_LINES", 100)
    with pytest.raises(UserError, match=r"line 10\d: over the limit of 100 empty lines"):
        load(tmp_path, gzip.compress((start + filler * 1000).encode()))
    assert len(load(tmp_path, LOG.replace("\n", "\r\r\n") * 200).requests) == 200


def test_a_prompt_past_the_limit(tmp_path):
    with pytest.raises(UserError, match=r"line 1: prompt length: .* over the limit"):
        load(tmp_path, jsonl(chat("word" * MAX_TOKENS)))


def test_a_source_that_is_no_file(tmp_path):
    with pytest.raises(UserError, match=r"no such file.*trace-round1, mixed"):
        load_trace(str(tmp_path / "absent"))
    with pytest.raises(UserError, match="has no readable file"):
        load_trace(str(tmp_path))
