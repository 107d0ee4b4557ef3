"""The HTTP requests to send, encoded ahead of their time."""

import json
from typing import Any, NamedTuple

from patcher.lab.workload import PromptBuilder, Request

# Ordinary tokens in any vocabulary of 32,000 or more, where special ones sit at either end.
DEFAULT_TOKEN_RANGE = range(1000, 30_000)
_PER_REQUEST = ("service_tier", "target_ttft_ms", "target_itl_ms")


class Payload(NamedTuple):
    path: str
    body: bytes


def token_payload(model: str, token_ids: list[int], output_tokens: int) -> Payload:
    """A completion of exactly this prompt and this many output tokens."""
    return _streamed(_exact_body(token_ids, output_tokens), model, priority=0)


def request_payload(
    request: Request, model: str, prompts: PromptBuilder, *, ignore_eos: bool = False
) -> Payload:
    """The logged body if the trace kept one, and otherwise token ids."""
    if request.body is None:
        body = _exact_body(prompts.token_ids(request), request.output_tokens)
    else:
        body = json.loads(request.body)
        # One answer of at most the length that the trace reports.
        for field in ("n", "best_of", "max_completion_tokens", "priority"):
            body.pop(field, None)
        body["max_tokens"] = request.output_tokens
        if ignore_eos:
            body["ignore_eos"] = True
    if request.prompt_logprobs:  # A stream allows only 0, which skips the cache all the same.
        body |= {"prompt_logprobs": 0, "echo": False}
    if request.service_tier:
        body["service_tier"] = request.service_tier
    if own := {name: value for name in _PER_REQUEST if (value := getattr(request, name))}:
        logged = body.get("vllm_xargs")
        body["vllm_xargs"] = logged | own if isinstance(logged, dict) else own
    return _streamed(body, model, request.priority)


def _exact_body(token_ids: list[int], output_tokens: int) -> dict[str, Any]:
    return {"prompt": token_ids, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}


def _streamed(body: dict[str, Any], model: str, priority: int) -> Payload:
    body |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    if priority:
        body["priority"] = priority
    path = "/v1/completions"
    if body.get("messages"):
        path = "/v1/chat/completions"
        # Otherwise vLLM sends nothing for the tokens that a tool or reasoning parser holds back.
        body["return_token_ids"] = True
    return Payload(path, json.dumps(body, separators=(",", ":")).encode())
