"""The messages of a chat, Anthropic or Responses body, as vLLM gives them to a chat template."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from patcher.lab.workload.counting import Chat
from patcher.lab.workload.readers.fields import RowError, show
from patcher.lab.workload.readers.json_rows import Row

_TEMPLATE_FIELDS = (
    "documents",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
# Claude Code opens each system prompt with a new hash, which vLLM drops to keep the prefix.
_DROPPED = "x-anthropic-billing-header"


class ChatReader:
    def __init__(self, body: Row) -> None:
        self._body = body
        self.uncounted: dict[str, None] = {}  # The types of the parts that have no text.
        self.is_translated = "system" in body  # If so, the chat route would misread the body.

    def read(self) -> Chat:
        body, messages = self._body, self._body.get("messages")
        if messages is None and "input" in body:
            messages, self.is_translated = list(map(_from_responses, _parts(body["input"]))), True
        if not isinstance(messages, list) or not messages:
            raise RowError(f"messages: expected a list of messages, found {show(messages)}")
        system = [
            self._text(part, "system")
            for part in _parts(body.get("system", body.get("instructions")))
        ]
        opening = "".join(text for text in system if not text.startswith(_DROPPED))
        flat = [{"role": "system", "content": opening}] if opening else []
        for position, message in enumerate(messages):
            flat += self._flattened(message, f"messages[{position}]")
        tools = [self._tool(tool) for tool in _optional(body, "tools", list)]
        arguments = {name: body[name] for name in _TEMPLATE_FIELDS if body.get(name) is not None}
        return Chat(flat, tools or None, arguments | _optional(body, "chat_template_kwargs", dict))

    def _flattened(self, message: object, field: str) -> Iterator[Row]:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RowError(f"{field}: expected an object with a role, found {show(message)}")
        if message.keys() == {"role", "content"} and isinstance(message["content"], str):
            yield message
            return
        calls = list(map(_with_parsed_arguments, _optional(message, "tool_calls", list)))
        reasoning = str(message.get("reasoning") or message.get("reasoning_content") or "")
        texts, has_results = [], False
        for part in _parts(message.get("content")):
            match part:
                case {"type": "tool_use"}:
                    function = {"name": part.get("name"), "arguments": part.get("input") or {}}
                    calls.append({"id": part.get("id"), "type": "function", "function": function})
                case {"type": "tool_result"}:
                    result = {"role": "tool", "tool_call_id": part.get("tool_use_id")}
                    yield from self._flattened(result | {"content": part.get("content")}, field)
                    has_results = True
                case {"type": "thinking", "thinking": str(thought)}:
                    reasoning += thought
                case _:
                    texts.append(self._text(part, f"{field}.content"))
                    continue
            self.is_translated = True
        added: Row = {"tool_calls": calls, "reasoning": reasoning, "reasoning_content": reasoning}
        if texts or not has_results:
            # vLLM joins text parts with a newline.
            yield message | {"content": "\n".join(texts)} | {k: v for k, v in added.items() if v}

    def _text(self, part: object, field: str) -> str:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                return text
            case {"type": str(kind), **rest} if kind != "text":
                self.uncounted[kind] = None
                self.is_translated |= "source" in rest or kind == "redacted_thinking"
                rest.pop("cache_control", None)  # It moves from turn to turn.
                # Prompts share nothing past images that differ.
                return f"{zlib.crc32(json.dumps(rest).encode()):08x}"
        raise RowError(f"{field}: expected text or a list of parts, found {show(part)}")

    def _tool(self, tool: object) -> object:
        if not isinstance(tool, dict) or "input_schema" not in tool:
            return tool
        self.is_translated = True
        function = {"name": tool.get("name"), "description": tool.get("description")}
        return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _from_responses(item: Any) -> object:
    match item:
        case {"role": _}:
            return item
        case {"type": "function_call_output"}:
            return {"role": "tool", "content": item.get("output")}
        case {"type": "reasoning"}:
            return {"role": "assistant", "content": item.get("content")}
    return {"role": "user", "content": item if isinstance(item, str) else json.dumps(item)}


def _with_parsed_arguments(call: Any) -> object:
    with suppress(LookupError, TypeError, ValueError):
        function = call["function"]
        return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    return call


def _optional(parent: Row, field: str, kind: type) -> Any:
    value = parent.get(field)
    if value is not None and not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise RowError(f"{field}: expected {expected}, found {show(value)}")
    return value or kind()


def _parts(content: object) -> list[Any]:
    if content is None:
        return []
    return content if isinstance(content, list) else [content]
