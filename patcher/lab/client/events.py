"""Follow one streamed completion, and record when its tokens come."""

import json
from typing import Any

from patcher.lab.results import RequestResult

_MAX_LINE_BYTES = 16 * 2**20
_MAX_COUNT = 2**31  # A server's count beyond it is nonsense, and ours is kept.
_OVERLOAD_STATUSES = (429, 503)


class StreamError(Exception):
    """The response is not a whole, successful completion."""

    def __init__(self, message: str, status: object = None) -> None:
        super().__init__(message)
        self.is_overload = status in _OVERLOAD_STATUSES


class CompletionStream:
    """Server-sent events with one JSON object to a `data:` line, as OpenAI's API has them."""

    def __init__(self, result: RequestResult) -> None:
        self._result = result
        self._partial_line = b""
        self._usage: dict[str, Any] = {}
        self._finished = False
        self._empty_finish_s: float | None = None

    def feed(self, data: bytes, now_s: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > _MAX_LINE_BYTES:
            raise StreamError("a line of the stream is over 16 MiB")
        for line in lines:
            if line.startswith(b"data:") and (text := line[5:].strip()) not in (b"", b"[DONE]"):
                try:
                    self._on_event(json.loads(text), now_s)
                except (ValueError, TypeError, AttributeError, RecursionError) as error:
                    raise StreamError("the stream has a malformed event") from error

    def close(self, now_s: float) -> None:
        """Call at the end of the response. The server's counts replace ours, where it has any."""
        self.feed(b"\n", now_s)
        if not self._finished:
            raise StreamError("the stream ended before the completion did")
        result = self._result
        generated = _count(self._usage, "completion_tokens")
        if self._empty_finish_s is not None and (generated or 0) > result.output_tokens:
            result.add_tokens(self._empty_finish_s)  # It was a token without text.
        if not result.output_tokens:
            raise StreamError("the completion has no tokens")
        result.output_tokens = generated or result.output_tokens
        result.prompt_tokens = _count(self._usage, "prompt_tokens") or result.prompt_tokens
        result.cached_tokens = _count(self._usage.get("prompt_tokens_details"), "cached_tokens")

    def _on_event(self, event: dict[str, Any], now_s: float) -> None:
        if event.get("error") or event.get("object") == "error":
            error = event["error"] if isinstance(event.get("error"), dict) else event
            raise StreamError(f"error in the stream: {error_message(event)}", error.get("code"))
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            reason = choice.get("finish_reason")
            if reason in ("abort", "error"):
                raise StreamError(f"the server ended the completion with {reason!r}")
            delta = choice.get("delta") or {}
            has_output = choice.get("text") or any(v for k, v in delta.items() if k != "role")
            if token_ids := choice.get("token_ids"):
                self._result.add_tokens(now_s, len(token_ids))
            # A token can have no text, but a chat's opening event, with the role, is no token.
            elif has_output or not (reason or delta.get("role")):
                self._result.add_tokens(now_s)
            elif reason:
                self._empty_finish_s = now_s
            self._finished |= bool(reason)


def error_message(body: object) -> str:
    """The message of an error body, in the shapes that vLLM and its proxies give it."""
    for key in ("error", "message", "detail"):
        if isinstance(body, dict):
            body = body.get(key, body)
    return " ".join(str(body).split())


def _count(usage: object, key: str) -> int | None:
    value = usage.get(key) if isinstance(usage, dict) else None
    return value if type(value) is int and 0 <= value < _MAX_COUNT else None
