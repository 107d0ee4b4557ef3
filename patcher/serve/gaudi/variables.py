"""The Gaudi settings, which `buckets` and `serve` read alike."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from patcher.errors import UserError
from patcher.policy.values import clean, count
from patcher.serve.gaudi.grid import BATCH_SIZES, MOST_GRAPHS, SEQ_MAX, SEQ_MIN, SEQ_STEP, Lengths
from patcher.serve.knobs.environ import read_variable
from patcher.serve.knobs.table import Knob

KV_TOKENS = "KV_CACHE_TOKENS"
LENGTH_VARIABLES = (SEQ_MIN, SEQ_MAX, SEQ_STEP)
MEANINGS = {
    SEQ_MIN: "Gaudi: shortest sequence to warm up for, in tokens",
    SEQ_MAX: "Gaudi: longest sequence to warm up for, in tokens",
    SEQ_STEP: "Gaudi: tokens from one length to the next",
    BATCH_SIZES: "Gaudi: batch sizes to warm up for, such as 1,8,128",
    KV_TOKENS: "Gaudi: size of the KV cache, which bounds the largest bucket",
}
FLAGS = {
    SEQ_MIN: "--seq-min",
    SEQ_MAX: "--seq-max",
    SEQ_STEP: "--seq-step",
    BATCH_SIZES: "--batch-sizes",
    KV_TOKENS: "--kv-tokens",
}
BLOCK_SIZE = Knob("block_size", "Tokens in a KV block", count(1, "128"))
BUCKET_FILE = "VLLM_BUCKETING_FROM_FILE"
CONTIGUOUS_PA = "VLLM_CONTIGUOUS_PA"

Given = Mapping[str, object]
"""What a command line says, by variable. It beats the environment."""
_Value = TypeVar("_Value")
_TRUE_TO_THE_PLUGIN = ("1", "on", "t", "true", "y", "yes")


def read_lengths(given: Given, environ: Mapping[str, str]) -> Lengths | None:
    values = {name: _read(name, _count, given, environ) for name in LENGTH_VARIABLES}
    missing = [name for name, value in values.items() if value is None]
    if len(missing) == len(values):
        return None
    if missing:
        raise UserError(f"the three lengths go together; also set {' and '.join(missing)}")
    return Lengths(*filter(None, values.values()))


def read_batch_sizes(given: Given, environ: Mapping[str, str]) -> list[int] | None:
    return _read(BATCH_SIZES, _batch_sizes, given, environ)


def read_kv_tokens(given: Given, environ: Mapping[str, str]) -> int | None:
    return _read(KV_TOKENS, _count, given, environ)


def refuse_contiguous_attention(environ: Mapping[str, str]) -> None:
    if (read_variable(environ, CONTIGUOUS_PA) or "").lower() in _TRUE_TO_THE_PLUGIN:
        raise UserError(
            f"{CONTIGUOUS_PA} is on, which picks a bucket by the highest block id in the cache "
            "instead of by sequence lengths; turn it off, or use the plugin's own buckets"
        )


def _read(
    name: str, parse: Callable[[str], _Value], given: Given, environ: Mapping[str, str]
) -> _Value | None:
    label, text = name, read_variable(environ, name)
    if given.get(name) is not None:
        label, text = f"{FLAGS[name]} ({name})", clean(str(given[name]))
    try:
        return None if text is None else parse(text)
    except ValueError as expected:
        raise UserError(f"{label} is {text!r}; set it to {expected}") from None


def _count(text: str) -> int:
    return int(count(1, "512 or 4K")(text))


def _batch_sizes(text: str) -> list[int]:
    try:
        sizes = sorted({_count(word.strip()) for word in text.split(",")})
    except ValueError:
        raise ValueError("whole numbers of 1 or more between commas, such as 1,8,128") from None
    if len(sizes) > MOST_GRAPHS:
        raise ValueError(f"at most {MOST_GRAPHS} sizes")
    return sizes
