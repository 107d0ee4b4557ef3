"""Count a prompt's tokens: with the model's tokenizer and chat template, or by estimate.

Both encode a prompt as BYTES_PER_TOKEN bytes a token, equal where the tokens are equal. Two
prompts can part only at a multiple of `unit_bytes`.
"""

import json
import os
from array import array
from dataclasses import dataclass, field
from typing import Any

from patcher.errors import UserError
from patcher.extras import needs_analysis_extra
from patcher.lab.workload.limits import MAX_TOKENS
from patcher.lab.workload.readers.fields import RowError

BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # Each with a string for `role` and for `content`.
    tools: list[Any] | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)


Prompt = Chat | str | list[int]


class ByteEstimator:
    """Four bytes of UTF-8 to a token, and five tokens around a message, as in ChatML."""

    unit_bytes = 1

    def __init__(self) -> None:
        self.estimated = False

    def encode(self, prompt: Prompt) -> bytes:
        if isinstance(prompt, list):
            return _pack(prompt)
        self.estimated = True
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        return text.encode(errors="replace")

    @staticmethod
    def _render(chat: Chat) -> str:
        opening = (chat.tools, chat.template_arguments.get("documents"))
        parts = [json.dumps(each, ensure_ascii=False) for each in opening if each]
        for message in chat.messages:
            calls = message.get("tool_calls")
            parts += [
                message["role"].ljust(12),
                str(message.get("reasoning") or ""),
                message["content"],
            ]
            parts += [json.dumps(calls, ensure_ascii=False) if calls else "", "\0" * 8]
        return "".join([*parts, "assistant".ljust(12)])


class TokenizerCounter:
    unit_bytes = BYTES_PER_TOKEN
    estimated = False

    def __init__(self, name: str) -> None:
        # Its advice to install torch does not apply to tokenizers.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        with needs_analysis_extra("--tokenizer"):
            from transformers import AutoTokenizer
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub client and each tokenizer backend have their own.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"cannot load the tokenizer {name}: {reason}") from error
        self._name = name

    def encode(self, prompt: Prompt) -> bytes:
        if isinstance(prompt, list):
            return _pack(prompt)
        is_chat = isinstance(prompt, Chat)
        text = self._render(prompt) if isinstance(prompt, Chat) else prompt
        utf8 = text.encode(errors="replace")  # JSON can hold half a surrogate pair.
        if len(utf8) > MAX_TOKENS * BYTES_PER_TOKEN:
            raise RowError(
                f"the prompt is over the limit of {MAX_TOKENS * BYTES_PER_TOKEN:,} bytes"
            )
        # A chat template writes its own special tokens.
        return _pack(self._tokenizer.encode(utf8.decode(), add_special_tokens=not is_chat))

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(f"the tokenizer {self._name} has no chat template to count messages")
        options = {"add_generation_prompt": True, "tools": chat.tools, **chat.template_arguments}
        # A log supplies the template's variables, never the template.
        options |= {"tokenize": False, "chat_template": None}
        try:
            return str(self._tokenizer.apply_chat_template(chat.messages, **options))
        except Exception as error:  # A template can raise anything.
            raise RowError(f"messages: the chat template refused them: {error}") from error


def _pack(token_ids: list[int]) -> bytes:
    return array("I", token_ids).tobytes()
