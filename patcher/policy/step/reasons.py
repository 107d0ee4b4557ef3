"""Why a prompt got no tokens in a step."""

from enum import StrEnum


class Reason(StrEnum):
    BUDGET = "token_budget"
    TARGET = "time_target"
    SLOTS = "slots"
    LONG_SLOTS = "long_slots"
    SEQUENCES = "sequence_count"
    KV_ROOM = "kv_room"
    ALIGNMENT = "block_alignment"
    SHARED_PREFIX = "shared_prefix"
    LORA = "lora_limit"
    # A cold prompt, for which the cached sessions leave no room.
    COLD_WAIT = "cold_wait"
    # Flex work, for which other requests leave no time or room.
    FLEX = "flex"
    # Waiting for a grammar, remote KV, streamed input or output still in flight.
    NOT_READY = "not_ready"
    # vLLM left out a planned chunk: encoder cache, a connector, a preemption, a throttled step.
    DECLINED = "declined"


class Growth(StrEnum):
    """Why a step was planned to take longer than the target."""

    UNREACHABLE = "unreachable"
    THROUGHPUT = "throughput"
    WAIT = "wait"
    KV_ROOM = "kv_room"
