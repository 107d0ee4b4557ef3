"""Reads a request's own targets and tier on the three OpenAI routes, before any stream starts.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/entrypoints/openai/completion/api_router.py
"""

from patcher.rewrite.edits import IMPORT_FRONT_END, Action, Edit, Rule


def router(folder: str) -> str:
    return f"entrypoints/openai/{folder}/api_router.py"


def before_handling(handler: str, code: str) -> Edit:
    anchor = f"_ = await handler.{handler}(request, raw_request)"
    return Edit(Action.INSERT_BEFORE, handler, anchor, code)


def _rule(name: str, folder: str, handler: str) -> Rule:
    call = before_handling(
        handler, "prefill_front_end.gather_targets(request, raw_request.headers)"
    )
    return Rule(f"targets-{name}", "request-targets", router(folder), (IMPORT_FRONT_END, call))


COMPLETIONS = _rule("completions", "completion", "create_completion")
CHAT = _rule("chat", "chat_completion", "create_chat_completion")
RESPONSES = _rule("responses", "responses", "create_responses")
