"""Keeps a hybrid model's prefill out of the CUDA graph that was captured for decodes.

Both model runners choose that graph by the batch's shape alone. For any chunk of 1 + k
tokens, with k speculative tokens, the graph then never writes the recurrent state.
https://github.com/vllm-project/vllm/issues/49918
"""

from patcher.rewrite.edits import OLD_DRAFTER, OLD_MODEL_RUNNER, Action, Contains, Edit, Rule

FEATURE = "prefill-graph"
EXECUTE = "GPUModelRunner.execute_model"
PROPOSE = "AutoRegressiveSpeculator.propose"

OLD_RUNNER = Rule(
    name="prefill-graph",
    feature=FEATURE,
    fixed_in="0.34.0",
    file=OLD_MODEL_RUNNER,
    edits=(
        Edit(
            Action.ADD_ARGUMENTS,
            EXECUTE,
            "_ = self._determine_batch_execution_and_padding(...)",
            "call(force_uniform_decode=False if self.model_config.is_hybrid and "
            "(self.input_batch.num_computed_tokens_cpu[:num_reqs] "
            "< self.input_batch.num_prompt_tokens[:num_reqs]).any() else None)",
        ),
    ),
    needs=(
        Contains(
            "GPUModelRunner._determine_batch_execution_and_padding",
            "self._is_uniform_decode(..., force_uniform_decode=force_uniform_decode)",
        ),
        Contains("GPUModelRunner._update_states", "self.input_batch.num_computed_tokens_cpu"),
        Contains("GPUModelRunner._update_states", "self.input_batch.num_prompt_tokens"),
    ),
)

NEW_RUNNER = Rule(
    name="prefill-graph-v2",
    feature=FEATURE,
    fixed_in="0.28.0",
    file="v1/worker/gpu/model_runner.py",
    edits=(
        # A dummy run's requests have no state.
        Edit(
            Action.INSERT_AFTER,
            EXECUTE,
            "uniform_tok_count = get_uniform_token_count(...)",
            """
            if uniform_tok_count is not None and self.model_config.is_hybrid and not dummy_run:
                states = self.req_states
                rows = [states.req_id_to_index[r] for r in scheduler_output.num_scheduled_tokens]
                if (states.num_computed_prefill_tokens[rows] < states.prefill_len.np[rows]).any():
                    uniform_tok_count = None
            """,
        ),
    ),
    needs=(
        Contains(EXECUTE, "dummy_run"),
        Contains("GPUModelRunner.prepare_inputs", "self.req_states.req_id_to_index"),
        Contains("GPUModelRunner.prepare_inputs", "self.req_states.prefill_len.np"),
        Contains("GPUModelRunner.prepare_inputs", "self.req_states.num_computed_prefill_tokens"),
    ),
    upstream=(Contains(EXECUTE, "self.gather_batch_req_state(...)"),),
)

# This drafter runs on the attention metadata that the runner built, so both must choose alike.
DRAFT = Rule(
    name="prefill-graph-draft",
    feature=FEATURE,
    fixed_in="0.28.0",
    file=OLD_DRAFTER,
    edits=(
        Edit(
            Action.INSERT_AFTER,
            PROPOSE,
            "uniform_token_count = get_uniform_token_count(...)",
            """
            if self.vllm_config.model_config.is_hybrid and input_batch.is_prefilling_np.any():
                uniform_token_count = None
            """,
            when=Contains(PROPOSE, "get_uniform_token_count(...)"),
        ),
    ),
)
