"""The two ways in which a log shows what prompts share: by their text, or by ids of blocks."""

from collections.abc import Callable, Hashable, Sequence

from patcher.workload.counting import BYTES_PER_TOKEN, ByteEstimator, TokenizerCounter
from patcher.workload.prefix_index import PrefixIndex
from patcher.workload.prefix_tree import ROOT, PrefixTree
from patcher.workload.readers.block_size import ID_BYTES, BlockSizes
from patcher.workload.readers.bodies import has_prompt, prompt_of
from patcher.workload.readers.fields import RowError, token_count
from patcher.workload.readers.json_rows import Row

_MOST_TOKENS_PER_COUNTED = 3  # Beyond this, the log has cut or redacted the text.

# The tree, the number in it of each node that `add` gave, and how finely it records sharing.
Prefixes = tuple[PrefixTree, Sequence[int], int | None]


class TextPrefixes:
    def __init__(self, tokenizer: str | None, note: Callable[[str], None]) -> None:
        self._counter = TokenizerCounter(tokenizer) if tokenizer else ByteEstimator()
        self._index = PrefixIndex(self._counter.unit_bytes)
        self._note = note
        self._recorded: dict[int, int] = {}
        self.estimated = self._has_any = False

    def add(self, body: Row, recorded: int, scope: Hashable) -> tuple[int, int, bool]:
        """The prompt's length and node, and whether the log has all of its text."""
        if not has_prompt(body) and body.get("input") is None:
            if recorded:
                return recorded, ROOT, False
            raise RowError("body: missing, or without messages, prompt or input")
        prompt, has_media = prompt_of(body)
        encoded = self._counter.encode(prompt)
        counted, node = _tokens_in(len(encoded)), self._index.add(encoded, scope)
        self._has_any = True
        if not recorded:
            self.estimated |= self._counter.estimated
            if has_media:
                self._note("images or other media, whose tokens are not counted")
            return token_count(counted, "prompt length"), node, True
        if recorded > _MOST_TOKENS_PER_COUNTED * counted:
            self._note("far less text than the recorded usage; the rest is taken as unshared")
            return recorded, node, has_media
        self._recorded.setdefault(node, recorded)
        return recorded, node, True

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
