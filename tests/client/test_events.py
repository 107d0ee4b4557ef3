import pytest

from patcher.lab.client.events import CompletionStream, StreamError
from patcher.lab.results import RequestResult
from tests.client.conftest import event, token


def follow(*timed_chunks):
    result = RequestResult("id", 0, 10)
    stream = CompletionStream(result)
    for now_s, data in timed_chunks:
        stream.feed(data, now_s)
    stream.close(99)
    return result


def delta(finish_reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


def test_role_finish_and_usage_events_are_not_tokens():
    usage = {"prompt_tokens": 12, "completion_tokens": 2}
    result = follow(
        (1, b": ping\n\n" + delta(role="assistant", content="")),
        (2, delta(reasoning="hm")),
        (4, delta(content="b")),
        (5, delta("stop")),
        (6, event(choices=[], usage=usage | {"prompt_tokens_details": {"cached_tokens": 8}})),
    )
    assert (result.first_token_s, result.finish_s, list(result.gaps_s)) == (2, 4, [2])
    assert (result.prompt_tokens, result.cached_tokens, result.output_tokens) == (12, 8, 2)


def test_tokens_without_text_count():
    usage = event(usage={"completion_tokens": 2})
    result = follow((1, token("")), (3, token("", "length")), (4, usage))
    assert (result.ttft_ms, result.tpot_ms) == (1000, 2000)


def test_tpot_uses_the_servers_count_where_tokens_come_together():
    usage = event(usage={"completion_tokens": 5})
    assert follow((1, token()), (3, token("bcde", "length") + usage)).tpot_ms == 500


def test_tokens_that_a_parser_holds_back_count_by_their_ids():
    def held(*ids, finish_reason=None):
        return event(choices=[{"delta": {}, "token_ids": ids, "finish_reason": finish_reason}])

    opening = event(choices=[{"delta": {"role": "assistant"}}], prompt_token_ids=[1, 2])
    result = follow((1, opening), (2, held(7)), (3, held(8, 9)), (5, held(2, finish_reason="stop")))
    assert (result.first_token_s, list(result.gaps_s), result.output_tokens) == (2, [1, 2], 4)


def test_an_absurd_count_is_not_believed():
    huge = 10**400
    usage = {"completion_tokens": huge, "prompt_tokens": huge}
    usage["prompt_tokens_details"] = {"cached_tokens": huge}
    result = follow((1, token()), (3, token("b", "length") + event(usage=usage)))
    assert (result.tpot_ms, result.prompt_tokens, result.cached_tokens) == (2000, 10, None)


def test_events_may_be_split_anywhere():
    data = (token() + token(finish_reason="stop")).replace(b"\n", b"\r\n")
    assert follow(*((1, bytes([byte])) for byte in data)).output_tokens == 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (token() + b"data: [DONE]\n\n", "ended before"),
        (token() + event(error={"message": "engine died"}), "engine died"),
        (token(finish_reason="abort"), "abort"),
        (delta("stop"), "no tokens"),
        (b"data: {oops\n\n", "malformed"),
        (event(choices=[7]), "malformed"),
    ],
)
def test_failures(data, cause):
    with pytest.raises(StreamError, match=cause):
        follow((1, data))
