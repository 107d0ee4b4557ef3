"""The prompt in an OpenAI request body."""

from typing import Any

from patcher.workload.counting import Chat, Prompt
from patcher.workload.readers.fields import RowError, show
from patcher.workload.readers.json_rows import Row


def prompt_of(body: Row) -> tuple[Prompt, bool]:
    """The prompt, and whether it has parts other than text, which cannot be counted."""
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
