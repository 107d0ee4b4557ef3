"""The rules, in the order in which their files are written."""

from patcher.rewrite.edits import Rule
from patcher.rewrite.rules import (
    aborted_offload,
    api_key,
    compile_cache,
    config_fields,
    drain,
    engine_flags,
    loaded_prompt,
    metrics,
    one_token_start,
    policy_hooks,
    prefill_graph,
    priority_preemption,
    recorder,
    refusals,
    request_targets,
    seeded_on_cpu,
    two_images,
    whole_prompt_encoder,
    whole_prompt_threshold,
)

RULES: tuple[Rule, ...] = (
    api_key.RULE,
    config_fields.RULE,
    compile_cache.RULE,
    metrics.FIELD,
    metrics.EXPORT,
    whole_prompt_threshold.RULE,
    whole_prompt_encoder.RULE,
    two_images.RULE,
    # Before the hooks, so that the policy is asked about the chunk that will run.
    one_token_start.RULE,
    policy_hooks.RULE,
    priority_preemption.RULE,
    loaded_prompt.RULE,
    recorder.HOOKS,
    metrics.REPORT,
    refusals.DECIDE,
    prefill_graph.OLD_RUNNER,
    prefill_graph.DRAFT,
    prefill_graph.NEW_RUNNER,
    seeded_on_cpu.RULE,
    aborted_offload.RULE,
    metrics.IDLE,
    refusals.SEND,
    refusals.RECEIVE,
    request_targets.HIDE,
    request_targets.STAMP,
    drain.WAIT,
    refusals.BACKGROUND,
    # Middleware, outermost first. The last uses what the one before it has read.
    drain.ANSWER,
    request_targets.READ,
    refusals.ANSWER,
    # Last: the flags must not exist until everything behind them does.
    recorder.SETUP,
    engine_flags.RULE,
)

RULES_BY_FILE = {rule.file: [r for r in RULES if r.file == rule.file] for rule in RULES}
