"""Find flags among `vllm serve` arguments, in every spelling that vLLM's parser takes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from patcher.serve.knobs.table import KNOBS, negated
from patcher.serve.launch.options import OPTIONS

_TWO_WAY = {"--enable-prefix-caching", *(knob.flag for knob in KNOBS if knob.is_switch)}
_SWITCHES = {
    *_TWO_WAY,
    *map(negated, _TWO_WAY),
    "--data-parallel-multi-port-external-lb",
    "--enforce-eager",
    "--grpc",
    "--headless",
}
_LISTS = {"--api-key", "--cudagraph-capture-sizes"}
KNOWN_FLAGS = {
    *(knob.flag for knob in KNOBS + OPTIONS),
    *_SWITCHES,
    *_LISTS,
    "--block-size",
    "--compilation-config",
    "--config",
    "--data-parallel-size-local",
    "--data-parallel-supervisor-port",
    "--hf-token",
    "--host",
    "--kv-transfer-config",
    "--num-gpu-blocks-override",
    "--spec-tokens",
    "--speculative-config",
    "--ssl-cert-reqs",
    "--ssl-certfile",
    "--uds",
}
_ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "-cc": "--compilation-config",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
_FLAG_START = re.compile(r"-[^0-9.]")


@dataclass(frozen=True)
class Flag:
    name: str
    """The full spelling, with dashes."""
    key: str
    """What follows the dot in `--compilation-config.key`."""
    values: tuple[str, ...]
    span: range
    """The positions of the flag and its values among the arguments."""


def find_flags(words: Sequence[str]) -> list[Flag]:
    """The uses of KNOWN_FLAGS, in order. All other words are vLLM's business."""
    flags = []
    for start, word in enumerate(words):
        spelling, equals, inline_value = word.partition("=")
        spelling, _, key = spelling.partition(".")
        if not (name := full_name(spelling)):
            continue
        stop = start + 1
        if not equals and name not in _SWITCHES:
            limit = len(words) if name in _LISTS else min(start + 2, len(words))
            while stop < limit and not _FLAG_START.match(words[stop]):
                stop += 1
        values = (inline_value,) if equals else tuple(words[start + 1 : stop])
        flags.append(Flag(name, key, values, range(start, stop)))
    return flags


def full_name(spelling: str) -> str | None:
    spelling = spelling.replace("_", "-")
    if spelling in KNOWN_FLAGS:
        return spelling
    if spelling in _ALIASES:
        return _ALIASES[spelling]
    # argparse takes any unambiguous prefix of a long flag.
    matches = [name for name in KNOWN_FLAGS if name.startswith(spelling)]
    return matches[0] if len(matches) == 1 else None


def without(words: Sequence[str], flags: Iterable[Flag]) -> list[str]:
    taken = {position for flag in flags for position in flag.span}
    return [word for position, word in enumerate(words) if position not in taken]
