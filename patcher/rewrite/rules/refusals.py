"""Carries the policy's refusal of a new request from the scheduler to the client, in five files.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/v1/engine/async_llm.py
"""

from patcher.rewrite.edits import (
    IMPORT_FRONT_END,
    IMPORT_HOOKS,
    SCHEDULER,
    Action,
    Contains,
    Edit,
    Rule,
)
from patcher.rewrite.rules.request_targets import before_handling, router

FEATURE = "refusals"
OUTPUT_HANDLER = "AsyncLLM._run_output_handler"
REGISTER = "register_generate_api_routers"

# The core's wrapper of add_request makes the decision.
DECIDE = Rule(
    name="refusal-decide",
    feature=FEATURE,
    file=SCHEDULER,
    edits=(
        Edit(
            Action.INSERT_BEFORE,
            "Scheduler.update_from_output",
            "engine_core_outputs = ...",
            "prefill_hooks.report_refusals(self, outputs, EngineCoreOutput)",
        ),
    ),
    needs=(
        Contains("Scheduler._free_request", "self.finished_req_ids.add(request_id)"),
        Contains("Scheduler._free_request", "self.finished_req_ids_dict[request.client_index]"),
        Contains("Scheduler.update_from_output", "outputs[request.client_index].append(...)"),
    ),
)

SEND = Rule(
    name="refusal-send",
    feature=FEATURE,
    file="v1/engine/core.py",
    edits=(
        IMPORT_HOOKS,
        Edit(
            Action.INSERT_AFTER,
            "EngineCoreProc._handle_client_request",
            "self.add_request(req, request_wave)",
            """
            if verdict := prefill_hooks.verdict_for_api_server(req):
                outputs = [EngineCoreOutput(req.request_id, [], stop_reason=verdict)]
                self.output_queue.put_nowait((req.client_index, EngineCoreOutputs(outputs=outputs)))
            """,
        ),
    ),
    needs=(Contains("EngineCoreProc._send_finish_outputs_to_client", "EngineCoreOutput(...)"),),
)

RECEIVE = Rule(
    name="refusal-receive",
    feature=FEATURE,
    file="v1/engine/async_llm.py",
    edits=(
        IMPORT_FRONT_END,
        Edit(
            Action.INSERT_AFTER,
            "AsyncLLM.add_request",
            "self.input_processor.assign_request_id(request)",
            "prefill_front_end.mark(request)",
        ),
        Edit(
            Action.INSERT_AFTER,
            f"{OUTPUT_HANDLER}.output_handler",
            "outputs = await engine_core.get_output_async()",
            """
            if await prefill_front_end.take_verdict(outputs, output_processor, engine_core):
                continue
            """,
        ),
    ),
    needs=(Contains(OUTPUT_HANDLER, "output_processor = self.output_processor"),),
)

BACKGROUND = Rule(
    name="refusal-background",
    feature=FEATURE,
    file=router("responses"),
    edits=(
        IMPORT_FRONT_END,
        before_handling(
            "create_responses", "if request.background:\n    prefill_front_end.never_refuse()"
        ),
    ),
)

ANSWER = Rule(
    name="refusal-answer",
    feature=FEATURE,
    file="entrypoints/generate/api_router.py",
    edits=(
        IMPORT_FRONT_END,
        Edit(Action.APPEND, REGISTER, code="prefill_front_end.install(app)"),
    ),
    needs=(Contains(REGISTER, "app"),),
)
