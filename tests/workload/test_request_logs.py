import json

import pytest

from patcher.errors import UserError
from patcher.lab.workload.describe import describe
from tests.workload.samples import chat, jsonl, load, logged, prompts_of, shape, shared_lengths

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [chat("Où est la gare ?"), chat("Hi"), chat("Où est la gare ?", "À gauche.", "Merci 🙂")]


@pytest.fixture(scope="module")
def tokenizer():
    transformers = pytest.importorskip("transformers")
    try:
        return transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")


def test_counts_and_sharing_are_the_tokenizers_own(tmp_path, tokenizer):
    real = [
        tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_dict=False
        )
        for body in TURNS
    ]
    trace = load(tmp_path, jsonl(*TURNS), tokenizer=MODEL)
    assert not trace.estimated
    assert [r.prompt_tokens for r in trace.requests] == [len(ids) for ids in real]
    assert shared_lengths(prompts_of(trace)) == shared_lengths(real)
    assert describe(trace)["conversations"]["growth_tokens"]["max"] == len(real[2]) - len(real[0])


def test_a_folder_without_a_tokenizer(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        load(tmp_path, jsonl(*TURNS), tokenizer=str(tmp_path))


def test_conversations_are_found_without_a_tokenizer(tmp_path):
    conversations = describe(load(tmp_path, jsonl(*TURNS)))["conversations"]
    assert (conversations["count"], conversations["turns"]["max"]) == (1, 2)


def test_parts_count_as_their_text(tmp_path):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "2"}]
    trace = load(tmp_path, jsonl(logged(0, chat(parts)), logged(0, json.dumps(chat("one\n2")))))
    first, second = prompts_of(trace)
    assert (first, trace.notes) == (second, ())


def test_bare_bodies_say_what_was_assumed(tmp_path):
    bodies = [{"prompt": [5, 6, 7]}, {"prompt": [5, 6, 8, 9], "max_completion_tokens": 3}]
    trace = load(tmp_path, jsonl(*bodies))
    assert shape(trace) == [(0, 3, 256), (0, 4, 3)]
    assert shared_lengths(prompts_of(trace)) == [2]
    assert not trace.estimated
    assert trace.notes == (
        "2 rows: no timestamp_ms, so all arrive at once",
        "1 row: no max_tokens, counted as 256 output tokens",
    )


def test_ids_priorities_and_bodies_follow_their_rows(tmp_path):
    late, early = chat("late", priority=3), chat("early")
    text = jsonl(logged(9, late, "a"), logged(1, early, "a"))
    requests = load(tmp_path, text, keep_bodies=True).requests
    assert [(r.id, r.priority, json.loads(r.body)) for r in requests] == [
        ("a#1", 0, early),
        ("a", 3, late),
    ]
    assert load(tmp_path, text).requests[0].body is None
