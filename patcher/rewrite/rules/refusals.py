"""Carries the policy's refusal of a new request from the scheduler to the client, in five files.

https://github.com/vllm-project/vllm/blob/v0.24.0/vllm/v1/engine/async_llm.py
"""

from patcher.rewrite.edits import (
    IMPORT_FRONT_END,
    SCHEDULER,
    Action,
    Contains,
    Edit,
    Rule,
    add_import,
)
from patcher.rewrite.rules.request_targets import (
    ADD_REQUEST,
    APP_FILE,
    ENGINE_CLIENT_FILE,
    REGISTER,
)

FEATURE = "refusals"
OUTPUT_HANDLER = "AsyncLLM._run_output_handler"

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
        add_import("from vllm._prefill.guard import verdict as prefill_verdict"),
        Edit(
            Action.INSERT_AFTER,
            "EngineCoreProc._handle_client_request",
            "self.add_request(req, request_wave)",
            """
            if verdict := prefill_verdict.on_arrival(self.scheduler, req):
                outputs = [EngineCoreOutput(req.request_id, [], stop_reason=verdict)]
                self.output_queue.put_nowait((req.client_index, EngineCoreOutputs(outputs=outputs)))
            """,
        ),
    ),
    needs=(
        Contains("EngineCoreProc._send_finish_outputs_to_client", "EngineCoreOutput(...)"),
        Contains("EngineCore.add_request", "self.scheduler"),
    ),
)

RECEIVE = Rule(
    name="refusal-receive",
    feature=FEATURE,
    file=ENGINE_CLIENT_FILE,
    edits=(
        IMPORT_FRONT_END,
        Edit(
            Action.INSERT_AFTER,
            ADD_REQUEST,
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
    file="entrypoints/openai/responses/api_router.py",
    edits=(
        IMPORT_FRONT_END,
        Edit(
            Action.INSERT_BEFORE,
            "create_responses",
            "_ = await handler.create_responses(request, raw_request)",
            "if request.background:\n    prefill_front_end.never_refuse()",
        ),
    ),
)

ANSWER = Rule(
    name="refusal-answer",
    feature=FEATURE,
    file=APP_FILE,
    edits=(
        IMPORT_FRONT_END,
        Edit(Action.APPEND, REGISTER, code="prefill_front_end.install_gate(app)"),
    ),
    needs=(Contains(REGISTER, "app"),),
)
