"""The prompt in an OpenAI request body."""

import json
from typing import Any

from patcher.workload.counting import Chat, Prompt
from patcher.workload.limits import MAX_ANSWERS
from patcher.workload.readers.fields import RowError, field_name, integer, show, token_count
from patcher.workload.readers.json_rows import Row, parse_object

_LOG_FIELDS = {
    *("request_id", "timestamp_ms", "timestamp", "response", "usage"),
    *("headers", "tenant", "tenant_id"),
}
_ROUTE_FIELDS = ("url", "path", "endpoint", "route")
_POOLING_ROUTES = ("/embeddings", "/embed", "/rerank", "/score", "/classify", "/pooling")
# An embedding's body has `input` too, but none of these.
_RESPONSES_FIELDS = {"max_output_tokens", "instructions", "tools", "stream", "temperature", "store"}


def body_of(row: Row, logged: object) -> Row:
    """The body that was `logged`, or else the row itself, less what a log adds."""
    if logged is None:
        return {key: value for key, value in row.items() if key not in _LOG_FIELDS}
    if isinstance(logged, str):  # Gateways often log the body as a string.
        logged = parse_object(logged, "body: expected a JSON object")
    if not isinstance(logged, dict):
        raise RowError(f"body: expected an object, found {show(logged)}")
    return {field_name(key): value for key, value in logged.items()}


def is_generation(row: Row, body: Row) -> bool:
    route = next((row[key] for key in _ROUTE_FIELDS if isinstance(row.get(key), str)), "")
    if route.endswith((*_POOLING_ROUTES, "/responses")):
        return route.endswith("/responses")
    if has_prompt(body) or body.keys().isdisjoint({"input", "query", "text_1"}):
        return True
    items = body.get("input")
    has_items = isinstance(items, list) and any(isinstance(item, dict) for item in items)
    return has_items or not body.keys().isdisjoint(_RESPONSES_FIELDS)


def has_prompt(body: Row) -> bool:
    """Whether it is a body of the chat or completions route, which `replay` can send as it is."""
    return body.get("messages") is not None or body.get("prompt") is not None


def answer_count(body: Row) -> int:
    count = integer(body.get("n") or 1, "n")
    if not 1 <= count <= MAX_ANSWERS:
        raise RowError(f"n: expected 1 to {MAX_ANSWERS:,}, found {show(count)}")
    return count


def output_limit(body: Row) -> int | None:
    for field in ("max_completion_tokens", "max_tokens", "max_output_tokens"):
        if body.get(field) is not None:
            return token_count(body[field], field, minimum=0)
    return None


def prompt_of(body: Row) -> tuple[Prompt, bool]:
    """The prompt, and whether it has parts other than text, which cannot be counted."""
    if "input" in body and not has_prompt(body):
        body = {"messages": _responses_messages(body), "tools": body.get("tools")}
    if body.get("messages") is None and "prompt" in body:
        return _completion_prompt(body["prompt"]), False
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise RowError(f"messages: expected a list of messages, found {show(messages)}")
    flattened, has_media = [], False
    for position, message in enumerate(messages):
        field = f"messages[{position}]"
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RowError(f"{field}: expected an object with a role, found {show(message)}")
        texts = [_text(part, f"{field}.content") for part in _parts(message.get("content"))]
        has_media |= None in texts
        # vLLM joins text parts with a newline.
        flattened.append(message | {"content": "\n".join(t for t in texts if t is not None)})
    tools = _optional(body, "tools", list)
    return Chat(flattened, tools, _optional(body, "chat_template_kwargs", dict) or {}), has_media


def _responses_messages(body: Row) -> list[Row]:
    """Tool calls and their results have no role, and count as their JSON."""
    opening = [{"role": "system", "content": text}] if (text := body.get("instructions")) else []
    return opening + [
        item
        if isinstance(item, dict) and "role" in item
        else {"role": "user", "content": item if isinstance(item, str) else json.dumps(item)}
        for item in _parts(body["input"])
    ]


def _optional(body: Row, field: str, kind: type) -> Any:
    value = body.get(field)
    if value is not None and not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise RowError(f"{field}: expected {expected}, found {show(value)}")
    return value


def _parts(content: object) -> list[object]:
    if content is None:
        return []
    return content if isinstance(content, list) else [content]


def _text(part: object, field: str) -> str | None:
    if isinstance(part, str):
        return part
    if isinstance(part, dict):
        if isinstance(text := part.get("text"), str):
            return text
        if part.get("type", "text") != "text":
            return None
    raise RowError(f"{field}: expected text or a list of parts, found {show(part)}")


def _completion_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(type(id_) is int and 0 <= id_ < 2**32 for id_ in prompt):
        return prompt
    raise RowError(f"prompt: expected one text or one list of token ids, found {show(prompt)}")
