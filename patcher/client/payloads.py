"""The HTTP requests to send, encoded ahead of their time."""

import json
from typing import Any, NamedTuple

from patcher.workload import PromptBuilder, Request

# Ordinary tokens in any vocabulary of 32,000 or more, where special ones sit at either end.
DEFAULT_TOKEN_RANGE = range(1000, 30_000)


class Payload(NamedTuple):
    path: str
    body: bytes


def token_payload(
    model: str, token_ids: list[int], output_tokens: int, priority: int = 0
) -> Payload:
    """A completion of exactly this prompt and this many output tokens."""
    body = {"prompt": token_ids, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}
    return _streamed(body, model, priority)


def request_payload(
    request: Request, model: str, prompts: PromptBuilder, *, ignore_eos: bool = False
) -> Payload:
    """The logged body if the trace kept one, and otherwise token ids."""
    if request.body is None:
        token_ids = prompts.token_ids(request)
        return token_payload(model, token_ids, request.output_tokens, request.priority)
    body = json.loads(request.body)
    # One answer of at most the length that the trace reports.
    for field in ("n", "best_of", "max_completion_tokens", "priority"):
        body.pop(field, None)
    body["max_tokens"] = request.output_tokens
    if ignore_eos:
        body["ignore_eos"] = True
    return _streamed(body, model, request.priority)


def _streamed(body: dict[str, Any], model: str, priority: int) -> Payload:
    body |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    if priority:
        body["priority"] = priority
    path = "/v1/chat/completions" if body.get("messages") else "/v1/completions"
    return Payload(path, json.dumps(body, separators=(",", ":")).encode())
