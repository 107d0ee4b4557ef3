import gzip

import pytest

from patcher.lab.workload import load_trace
from tests.workload.samples import (
    AZURE_HEADER,
    chat,
    jsonl,
    load,
    logged,
    mooncake,
    prompts_of,
    public_data,
    shape,
    shared_lengths,
)

EXPECTED = [(0.0, 1200, 20), (1.5, 30, 20)]
SAMPLES = {
    "Azure CSV": AZURE_HEADER + "2023-11-16 23:59:59.5,1200,20\n2023-11-17 00:00:01,30,20\n",
    "BurstGPT CSV": "Timestamp,Model,Request tokens,Response tokens\n5,a,1200,20\n6.5,a,30,20\n",
    "Mooncake JSONL": jsonl(mooncake(500, 1200, [0, 1, 2], 20), mooncake(2000, 30, [3], 20)),
    "request log": jsonl(logged(500, chat("x" * 4768)), logged(2000, chat("y" * 88))),
}


def last_two_swapped(text):
    *above, a, b = text.splitlines(keepends=True)
    return "".join([*above, b, a])


SAVED_AS = {
    "plain": str,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": str.rstrip,
    "title": lambda text: "Traffic, November\n\n" + text,
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "unsorted": last_two_swapped,
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("format_name", SAMPLES)
def test_every_format_however_saved(tmp_path, format_name, saved_as):
    trace = load(tmp_path, SAVED_AS[saved_as](SAMPLES[format_name]))
    assert (trace.format, shape(trace)) == (format_name, EXPECTED)
    assert trace.estimated == (format_name == "request log")
    assert not trace.synthetic


@pytest.mark.parametrize(
    "text",
    [
        "timestamp;contexttokens;generatedtokens\n0;1.200;20\n;;\n1,5;30;20\n",
        "sep=\t\nGenerated Tokens\tcontext_tokens\tTimeStamp\n20\t1 200\t0\n20.0\t30\t1.5\n",
        '"TIMESTAMP", "ContextTokens", "GeneratedTokens"\n"0", "1,200", "20",\n1.5, 30, 20\n',
        "Priority," + AZURE_HEADER + "high,0,1200,20\nlow,1.5,30,20\n",
        "Usage\n" + AZURE_HEADER + "0,1200,20\n1.5,30,20\n",
        AZURE_HEADER + "0,1200,20\n\ufeff" + AZURE_HEADER + "1.5,30,20\n",
        'Note,Timestamp,Request tokens,Response tokens\n"two\nlines",0,1200,20\n,1.5,30,20\n',
    ],
)
def test_csv_dialects(tmp_path, text):
    assert shape(load(tmp_path, text)) == EXPECTED


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2023-11-16T23:59:59.5Z", "2023-11-17T01:00:01+01:00"),
        ("2023/11/16 23:59:59.5", "2023/11/17 0:00:01"),
        ("11/16/2023 11:59:59.5 PM", "11/17/2023 12:00:01 AM"),
        ("12.11.2023 23:59:59,5", "13.11.2023 00:00:01"),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:01.5"),
        ("Thu, 16 Nov 2023 23:59:59.5 GMT", "November 16th, 2023 19:00:01 -0500"),
        ("16/Nov/2023:23:59:59.5 +0000", "17-Nov-23 00:00:01"),
        ("1700179199.5", "1700179201"),
        ("1700179199500", "1700179201000"),
    ],
)
def test_time_spellings(tmp_path, first, second):
    text = AZURE_HEADER + f'"{first}",1200,20\n"{second}",30,20\n'
    assert shape(load(tmp_path, text)) == EXPECTED


def test_burstgpt_failures_are_reported(tmp_path):
    trace = load(tmp_path, "Timestamp,Request tokens,Response tokens\n1,0,0\n2,9,0\n3,7,4\n")
    assert shape(trace) == [(0, 9, 1), (1, 7, 4)]
    assert trace.notes == (
        "1 row: a failed request without tokens, left out",
        "1 row: no output tokens, counted as 1",
    )


@pytest.mark.parametrize(
    ("rows", "block", "shared"),
    [
        ([(1200, [0, 1, 2]), (1100, [0, 1, 3])], 512, 1024),
        ([(40, [0, 1, 2]), (60, [0, 1, 3, 4])], 16, 32),
        ([(79, [0, 1, 2, 3]), (16, [0]), (31, [0])], 16, 16),  # No id for a partial block.
        ([(600, [0, 1]), (900, [0, 1])], 512, 600),
        ([(600, ["a", 2**64]), (900, ["a", "c"])], 512, 512),
        ([(600, [0, 1]), (600, [2, 1])], 512, 0),  # An id counts only after the same ids.
    ],
)
def test_mooncake_blocks(tmp_path, rows, block, shared):
    trace = load(tmp_path, jsonl(*(mooncake(0, *row) for row in rows)))
    prompts = prompts_of(trace)
    assert trace.block_tokens == block
    assert [len(prompt) for prompt in prompts] == [length for length, _ in rows]
    assert shared_lengths(prompts)[0] == shared


def test_a_given_block_size_may_cover_only_the_start(tmp_path):
    text = jsonl(mooncake(0, 5000, [0]), mooncake(0, 300, [0, 1]))
    assert shared_lengths(prompts_of(load(tmp_path, text, block_tokens=100))) == [100]


@pytest.mark.parametrize(
    ("name", "count", "block", "first"),
    [
        ("traces/mooncake_conversation_trace.jsonl", 12_031, 512, (0, 6758, 500)),
        ("traces/azure_llm_2023_conv.csv", 19_366, None, (0, 374, 44)),
        ("measured/llmservingsim_workload_block16.jsonl", 300, 16, (0, 2358, 531)),
    ],
)
def test_public_traces(name, count, block, first):
    trace = load_trace(public_data(name))
    assert (len(trace.requests), trace.block_tokens, shape(trace)[0]) == (count, block, first)
