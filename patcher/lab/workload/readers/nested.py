"""Unpack logs whose rows are not one request each into rows that are.

Keys that start with @ cannot come from a file, and tell the reader how turns are linked.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator

from patcher.lab.workload.readers.fields import RowError, duration, field_name, flag
from patcher.lab.workload.readers.json_rows import Row

NO_GENERATION = {"@left_out": "no generation, such as an embedding"}
_LITELLM_CHATS = ("completion", "acompletion", "anthropic_messages")


def bailian_chats(rows: Iterable[Row]) -> Iterator[Row]:
    session_of: dict[str, str] = {}
    for row in rows:
        chat = str(row.get("chat_id"))
        session = session_of[chat] = session_of.get(str(row.get("parent_chat_id")), chat)
        yield row | {"session_id": session}


def litellm_calls(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        kind, parameters = str(row.get("call_type")).lower(), row.get("model_parameters")
        body = parameters if isinstance(parameters, dict) else {}
        if "completion" not in kind and not row.get("completion_tokens"):
            yield NO_GENERATION
        elif flag(row, "cache_hit"):
            yield {"@left_out": "answered from the gateway's cache"}
        else:
            is_chat = kind in _LITELLM_CHATS and isinstance(row.get("messages"), list)
            if kind == "anthropic_messages":  # The log may lack its system prompt.
                body = {"system": None} | body
            yield row | {"body": body | {"messages": row["messages"] if is_chat else None}}


def spans(rows: Iterable[Row]) -> Iterator[Row]:
    """OTLP's JSON. vLLM writes the older names of the counts, and others the newer."""
    first_name: dict[str, object] = {}
    for row in rows:
        for resource in _objects(row, "resource_spans"):
            for span in (
                s for by in _objects(resource, "scopeSpans") for s in _objects(by, "spans")
            ):
                found: Row = {"start_time_unix_nano": span.get("startTimeUnixNano")}
                for pair in _objects(span, "attributes"):
                    if isinstance(typed := pair.get("value"), dict) and typed:
                        key = field_name(str(pair.get("key"))).removeprefix("gen_ai_usage_")
                        found[key] = next(iter(typed.values()))
                prompt = found.get("prompt_tokens", found.get("input_tokens"))
                output = found.get("completion_tokens", found.get("output_tokens"))
                # An agent's span may have the sums of its calls.
                if prompt is None or found.get("gen_ai_operation_name") == "invoke_agent":
                    continue
                call, name = f"{span.get('traceId')} {prompt} {output}", span.get("name")
                if output is None:
                    yield NO_GENERATION
                elif span.get("traceId") and first_name.setdefault(call, name) != name:
                    yield {"@left_out": "another service's span of the same request"}
                else:
                    model = found.get("gen_ai_request_model", found.get("gen_ai_response_model"))
                    # By the conventions, `input_tokens` has the cached ones in it here.
                    yield found | {"model": model, "prompt_tokens": prompt}


def bench_requests(rows: Iterable[Row]) -> Iterator[Row]:
    keys = ("start_times", "input_lens", "output_lens")
    for row in rows:
        lists = [row[key] for key in keys if isinstance(row.get(key), list)]
        if len(lists) < len(keys) or len(set(map(len, lists))) > 1:
            raise RowError(
                f"expected {', '.join(keys)} as lists of one length, "
                "which `vllm bench serve --save-result --save-detailed` writes"
            )
        for start, prompt, output in zip(*lists, strict=True):
            # A request that failed has its prompt's length, and no output.
            yield dict(zip(keys, (start, prompt if output else 0, output), strict=True))


def agent_turns(rows: Iterable[Row]) -> Iterator[Row]:
    """kv-cache-tester's sessions, one to a row or file."""
    seen: Counter[str] = Counter()
    for row in rows:
        session = str(row.get("id", "session"))
        seen[session] += 1
        if seen[session] > 1:
            session += f"#{seen[session]}"
        scope = session if row.get("hash_id_scope", "local") != "global" else None
        shared = {"session_id": session, "@scope": scope, "@block_size": row.get("block_size")}
        for turn in _chain(row, session, (), None):
            yield turn | shared


def _chain(
    agent: Row, name: str, after: tuple[str, ...], start_s: float | None
) -> Generator[Row, None, tuple[str, ...]]:
    """An agent's turns, from `start_s` if given. Returns what the next turn would wait for.

    Sub-agents start together when the turn before them ends, and the next turn waits for them.
    """
    spawned: tuple[str, ...] = ()
    shift_s, ended_s, delegated_s = None, start_s or 0.0, 0.0
    for number, entry in enumerate(_objects(agent, "requests")):
        if entry.get("type") == "subagent":
            last = yield from _chain(entry, f"{name}-s{number}", after, ended_s)
            if entry.get("status") != "async_launched":
                spawned += last
                delegated_s = max(delegated_s, duration(entry, "duration_ms") / 1000)
            continue
        logged_s = duration(entry, "t")
        if shift_s is None:
            shift_s = 0.0 if start_s is None else start_s - logged_s
        sent_s, turn = logged_s + shift_s, f"{name}-t{number}"
        pause_s = duration(entry, "think_time", default=sent_s - ended_s)
        links = {"@after": spawned or after, "@think_s": round(max(pause_s - delegated_s, 0), 6)}
        counts = {key: entry.get(key) for key in ("in", "out", "hash_ids", "model")}
        yield counts | links | {"request_id": turn, "t": sent_s}
        after, spawned, delegated_s = (turn,), (), 0.0
        ended_s = sent_s + duration(entry, "api_time")
    return spawned or after


def _objects(parent: Row, key: str) -> list[Row]:
    value = parent.get(key) or []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RowError(f"{key}: expected a list of objects")
    return value
