"""Keeps VLLM_API_KEY out of the compile cache, which compose stores in a volume.

https://github.com/vllm-project/vllm/blob/v0.28.0/vllm/envs.py
"""

from patcher.rewrite.edits import ENVS, Action, Contains, Edit, Rule

RULE = Rule(
    name="api-key",
    feature="api-key",
    fixed_in="0.29.0",
    file=ENVS,
    edits=(
        Edit(
            Action.ADD_ELEMENTS,
            "compile_factors",
            "ignored_factors: ... = {...}",
            '{"VLLM_API_KEY"}',
        ),
    ),
    upstream=(Contains("compile_factors", '{..., "VLLM_API_KEY", ...}'),),
)
