"""The logs that are known by their fields, and what each calls the things that are read."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from patcher.lab.workload.readers import nested
from patcher.lab.workload.readers.json_rows import Row

REQUIRED = ("arrival", "prompt_tokens", "output_tokens")


def _usage(*names: str) -> tuple[str, ...]:
    places = ("", "usage.", "response.usage.", "response.body.usage.", "response_body.usage.")
    return tuple(place + name for place in places for name in names)


def _per_request(name: str, *headers: str) -> tuple[str, ...]:
    return (f"body.vllm_xargs.{name}", f"body.{name}", name, *(f"headers.{h}" for h in headers))


# For each role, the columns or dotted paths that are tried in turn, unless a layout has its own.
COLUMNS: Mapping[str, tuple[str, ...]] = {
    "arrival": ("timestamp_ms", "timestamp", "arrival_s", "start_time", "created_at", "created"),
    "prompt_tokens": _usage("prompt_tokens", "input_tokens"),
    "output_tokens": _usage("completion_tokens", "output_tokens"),
    "request_id": ("request_id",),
    "model": ("body.model", "model"),
    "session": ("session_id",),
    # Never the body's `user`, which a server does not go by either.
    "tenant": (
        *("tenant", "tenant_id", "metadata.user_api_key_team_id"),
        *("headers.x-llm-d-inference-fairness-id", "headers.x-litellm-user_api_key_team_id"),
    ),
    "priority": ("body.priority", "priority"),
    "hash_ids": ("hash_ids",),
    "cache_salt": ("body.cache_salt", "cache_salt"),
    "body": ("body",),
    "service_tier": _per_request("service_tier"),
    "target_ttft_ms": _per_request("target_ttft_ms", "x-slo-ttft-ms", "x-llm-d-slo-ttft-ms"),
    "target_itl_ms": _per_request("target_itl_ms", "x-slo-tpot-ms", "x-llm-d-slo-tpot-ms"),
}

# Counts that stand beside the prompt's, wherever that is.
_BESIDE_PROMPT = {
    "cache_read_tokens": ("cache_read_input_tokens",),
    "cache_write_tokens": ("cache_creation_input_tokens", "cache_write_input_tokens"),
    "reasoning_tokens": (
        "reasoning_tokens",
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
    ),
    "total_tokens": ("total_tokens",),
}


@dataclass(frozen=True)
class Layout:
    name: str  # {} stands for CSV or JSONL.
    marks: tuple[str, ...]  # It is this layout if a row has all the keys of any one mark.
    required: tuple[str, ...] = ()  # Its own names for the roles in REQUIRED.
    own: Mapping[str, str] = field(default_factory=dict)  # And for other roles.
    roles: tuple[str, ...] = tuple(COLUMNS)  # Those that it reads under their usual names.
    unit: str = "s"
    unit_is_certain: bool = True  # False where tools write the same fields in other units.
    has_text: bool = False
    has_failures: bool = False  # Rows without any tokens are left out.
    has_turns: bool = False  # aiperf's: a later turn has a delay, and only its new tokens.
    unpack: Callable[[Iterable[Row]], Iterator[Row]] = iter

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        own = {**dict(zip(REQUIRED, self.required, strict=False)), **self.own}
        usual = {role: COLUMNS[role] for role in self.roles}
        paths = usual | {role: (path,) for role, path in own.items()}
        places = dict.fromkeys(path[: path.rfind(".") + 1] for path in paths["prompt_tokens"])
        return paths | {
            role: tuple(place + name for place in places for name in names)
            for role, names in _BESIDE_PROMPT.items()
        }


_MOONCAKE = ("timestamp", "input_length", "output_length")
LAYOUTS = (
    Layout(
        "Bailian {}",
        ("parent_chat_id input_length",),
        _MOONCAKE,
        {"request_id": "chat_id"},
        unpack=nested.bailian_chats,
    ),
    Layout(
        "Mooncake {}",
        ("input_length", "output_length"),
        _MOONCAKE,
        unit="ms",
        unit_is_certain=False,
        has_turns=True,
    ),
    Layout(
        "LiteLLM log",
        ("call_type start_time",),
        ("startTime", "prompt_tokens", "completion_tokens"),
        {"request_id": "id"},
        has_text=True,
        has_failures=True,
        unpack=nested.litellm_calls,
    ),
    Layout(
        "request log",
        ("body", "messages", "prompt", "input model"),
        unit_is_certain=False,
        has_text=True,
        has_failures=True,
    ),
    Layout(
        "Azure {}",
        ("context_tokens", "generated_tokens"),
        ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
        roles=("model",),
        unit_is_certain=False,
    ),
    Layout(
        "BurstGPT {}",
        ("request_tokens", "response_tokens"),
        ("Timestamp", "Request tokens", "Response tokens"),
        roles=("model",),
        has_failures=True,
    ),
    Layout(
        "OpenTelemetry spans",
        ("resource_spans",),
        own={"arrival": "startTimeUnixNano", "request_id": "gen_ai.request.id"},
        has_failures=True,
        unpack=nested.spans,
    ),
    Layout(
        "vllm bench serve result",
        ("input_lens", "num_prompts completed"),
        ("start_times", "input_lens", "output_lens"),
        has_failures=True,
        unpack=nested.bench_requests,
    ),
    Layout(
        "kv-cache-tester sessions",
        ("requests block_size", "requests hash_id_scope"),
        ("t", "in", "out"),
        has_failures=True,
        unpack=nested.agent_turns,
    ),
    Layout("token counts, {}", ("",), unit_is_certain=False, has_failures=True),
)


def matching(keys: Collection[str], columns: Mapping[str, str]) -> Iterator[Layout]:
    """The layouts that a row with these keys may have, best first, under the user's `columns`."""
    for layout in LAYOUTS:
        if any(all(key in keys for key in mark.split()) for mark in layout.marks):
            has_text = layout.has_text or "body" in columns
            yield replace(layout, own={**layout.own, **columns}, has_text=has_text)
