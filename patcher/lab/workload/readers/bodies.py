"""What a logged request body asks for."""

from patcher.lab.workload.limits import MAX_ANSWERS, MAX_REQUESTS_IN_BODY
from patcher.lab.workload.readers.fields import (
    RowError,
    field_name,
    flag,
    integer,
    show,
    token_count,
)
from patcher.lab.workload.readers.json_rows import Row, parse_object

_LOG_FIELDS = {
    *("request_id", "timestamp_ms", "timestamp", "response", "usage"),
    *("headers", "tenant", "tenant_id"),
}
_ROUTE_FIELDS = ("url", "path", "endpoint", "route")
_OTHER_ROUTES = (
    *("/embeddings", "/embed", "/rerank", "/score", "/classify", "/pooling"),
    *("/tokenize", "/count_tokens"),
)
# An embedding's body has `input` too, but none of these.
_RESPONSES_FIELDS = {"max_output_tokens", "instructions", "tools", "stream", "temperature", "store"}


def body_of(row: Row, logged: object) -> Row:
    """The body that was `logged`, or else the row itself, less what a log adds."""
    if logged is None:
        return {key: value for key, value in row.items() if key not in _LOG_FIELDS}
    if isinstance(logged, str):  # Gateways often log the body as a string.
        logged = parse_object(logged, "body: expected a JSON object")
    if not isinstance(logged, dict):
        raise RowError("body: expected an object")
    return {field_name(key): value for key, value in logged.items()}


def is_generation(row: Row, body: Row) -> bool:
    url = next((row[key] for key in _ROUTE_FIELDS if isinstance(row.get(key), str)), "")
    if (route := url.partition("?")[0]).endswith((*_OTHER_ROUTES, "/responses")):
        return route.endswith("/responses")
    if body.get("messages") or body.get("prompt") or not body.keys() & {"input", "query", "text_1"}:
        return True
    items = body.get("input")
    has_items = isinstance(items, list) and any(isinstance(item, dict) for item in items)
    return has_items or not body.keys().isdisjoint(_RESPONSES_FIELDS)


def one_for_each_prompt(body: Row) -> list[Row]:
    """vLLM makes a request of each prompt in a list."""
    match body.get("messages"), body.get("prompt"):
        case None, [str() | list(), *_] as prompts:
            return [body | {"prompt": prompt} for prompt in prompts]
    return [body]


def completion_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and all(type(id_) is int and 0 <= id_ < 2**32 for id_ in prompt):
        return prompt
    raise RowError(f"prompt: expected text, token ids or a list of either, found {show(prompt)}")


def scores_prompt(body: Row) -> bool:
    """Whether vLLM sets `prompt_logprobs` for it. In a chat, `echo` is enough."""
    echoed = body.get("top_logprobs", 0) if body.get("messages") else body.get("logprobs")
    return body.get("prompt_logprobs") is not None or (flag(body, "echo") and echoed is not None)


def answer_count(body: Row, prompts: int) -> int:
    count = integer(body.get("n") or 1, "n")
    if not 1 <= count <= MAX_ANSWERS:
        raise RowError(f"n: expected 1 to {MAX_ANSWERS:,}, found {show(count)}")
    if count * prompts > MAX_REQUESTS_IN_BODY:
        raise RowError(
            f"prompt: its prompts times n are over the limit of {MAX_REQUESTS_IN_BODY:,}"
        )
    return count


def output_limit(body: Row) -> int | None:
    for field in ("max_completion_tokens", "max_tokens", "max_output_tokens"):
        if body.get(field) is not None:
            return token_count(body[field], field, minimum=0)
    return None
