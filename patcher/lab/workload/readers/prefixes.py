"""The two ways in which a log shows what prompts share: by their text, or by ids of blocks."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from patcher.lab.workload.counting import BYTES_PER_TOKEN, ByteEstimator, TokenizerCounter
from patcher.lab.workload.prefix_index import PrefixIndex
from patcher.lab.workload.prefix_tree import ROOT, PrefixTree
from patcher.lab.workload.readers.block_size import ID_BYTES, BlockSizes
from patcher.lab.workload.readers.bodies import completion_prompt
from patcher.lab.workload.readers.chats import ChatReader
from patcher.lab.workload.readers.fields import RowError, integer, show, token_count
from patcher.lab.workload.readers.json_rows import Row

_MOST_TOKENS_PER_COUNTED = 3  # Beyond this, the log has cut or redacted the text.

# The tree, the number in it of each node that `add` gave, and how finely it records sharing.
Prefixes = tuple[PrefixTree, Sequence[int], int | None]


class TextPrompt(NamedTuple):
    tokens: int
    node: int
    body: Row | None  # None unless `replay` can send it as it was logged.


class TextPrefixes:
    def __init__(self, tokenizer: str | None, note: Callable[[str], None]) -> None:
        self._counter = TokenizerCounter(tokenizer) if tokenizer else ByteEstimator()
        self._index = PrefixIndex(self._counter.unit_bytes)
        self._note = note
        self._recorded: dict[int, int] = {}
        self.estimated = self._has_any = False

    def add(self, bodies: list[Row], recorded: int, scope: Hashable) -> list[TextPrompt]:
        """`recorded` is the usage of all the bodies together, or 0."""
        if all(bodies[0].get(field) is None for field in ("messages", "prompt", "input")):
            if recorded:
                return [TextPrompt(recorded, ROOT, None)]
            raise RowError("body: missing, or without messages, prompt or input")
        encodings, uncounted, is_translated = self._encode(bodies)
        counted = sum(_tokens_in(len(encoded)) for encoded in encodings)
        is_cut = recorded > _MOST_TOKENS_PER_COUNTED * counted
        if is_cut:
            self._note("far less text than the recorded usage; the rest is taken as unshared")
        if not recorded:
            self.estimated |= self._counter.estimated
            for part in uncounted:
                self._note(f"{part}, whose tokens are not counted")
        can_be_sent = not is_translated and (not is_cut or bool(uncounted))
        prompts, self._has_any = [], True
        for body, encoded in zip(bodies, encodings, strict=True):
            tokens, node = _tokens_in(len(encoded)), self._index.add(encoded, scope)
            if recorded:
                tokens = max(
                    round(recorded * (tokens / counted if counted else 1 / len(bodies))), 1
                )
                if encoded and not is_cut:
                    self._recorded.setdefault(node, tokens)
            tokens = token_count(tokens, "prompt length")
            prompts.append(TextPrompt(tokens, node, body if can_be_sent else None))
        return prompts

    def _encode(self, bodies: list[Row]) -> tuple[list[bytes], list[str], bool]:
        """Also what has no text to count, and whether it is for a route that `replay` lacks."""
        body, chat = bodies[0], ChatReader(bodies[0])
        is_chat = body.get("messages") is not None or body.get("prompt") is None
        prompts = [chat.read()] if is_chat else [completion_prompt(b["prompt"]) for b in bodies]
        encodings = list(map(self._counter.encode, prompts))
        if (kept := integer(body.get("truncate_prompt_tokens") or 0, "truncate_prompt_tokens")) > 0:
            size, from_right = kept * BYTES_PER_TOKEN, body.get("truncation_side") == "right"
            encodings = [each[:size] if from_right else each[-size:] for each in encodings]
        uncounted = [f"a part of type {show(kind)}" for kind in chat.uncounted]
        uncounted += (
            field for field in ("prompt_embeds", "previous_response_id") if body.get(field)
        )
        return encodings, uncounted, chat.is_translated

    def finish(self) -> Prefixes:
        width = self._counter.unit_bytes
        tree, nodes = self._index.to_tree(lambda units: _tokens_in(units * width), self._recorded)
        return tree, nodes, 1 if self._has_any else None


class BlockPrefixes:
    def __init__(self, block_tokens: int | None) -> None:
        self._index, self._sizes = PrefixIndex(ID_BYTES), BlockSizes(block_tokens)
        self._is_given = block_tokens is not None
        self._has_any = False

    def add(self, ids: bytes, prompt_tokens: int, scope: Hashable, stated_size: object) -> int:
        if stated_size and not self._is_given:
            size = token_count(stated_size, "block_size")
            if self._sizes.given not in (None, size):
                raise RowError(f"block_size: {size}, but {self._sizes.given} in earlier sessions")
            self._sizes.given = size
        self._sizes.add(prompt_tokens, len(ids) // ID_BYTES)
        self._has_any = True
        return self._index.add(ids, scope)

    def finish(self) -> Prefixes:
        block = self._sizes.best()
        tree, nodes = self._index.to_tree(lambda blocks: blocks * block)
        return tree, nodes, block if self._has_any else None


def _tokens_in(byte_count: int) -> int:
    return -(-byte_count // BYTES_PER_TOKEN)
