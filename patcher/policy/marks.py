"""Prompts are compared by a sample of their block hashes. Each covers all that is before it."""

from .compat import Request

_EVERY_TOKENS = 256


class Marks:
    def __init__(self, hash_size: int) -> None:
        self.stride = max(1, _EVERY_TOKENS // hash_size)
        self.tokens_apart = self.stride * hash_size

    def of(self, request: Request) -> list[bytes]:
        return request.block_hashes[self.stride - 1 :: self.stride]

    def at(self, request: Request, index: int) -> bytes:
        return request.block_hashes[(index + 1) * self.stride - 1]
