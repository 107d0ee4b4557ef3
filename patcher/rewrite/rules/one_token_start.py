"""Keeps a hybrid model's first chunk from having the size of a decode.

The old model runner can take a first chunk of 1 token, or of 1 + k with k speculative tokens,
for a decode, and then reads the recurrent state that another request left behind.
https://github.com/vllm-project/vllm/pull/51483
"""

from patcher.rewrite.edits import CORE, SCHEDULER, Contains, Rule
from patcher.rewrite.rules.policy_hooks import INIT, before_admission

# Stock is left alone once that runner is gone. A policy cuts alike on every release.
# With nothing running, waiting would bring no larger chunk.
GUARD = """
if (
    self.has_mamba_layers
    and (hasattr(self, "use_v2_model_runner") or self.prefill_policy is not None)
    and num_computed_tokens == 0
    and num_new_tokens < request.num_tokens
):
    if num_new_tokens == 1 + self.num_spec_tokens > 1:
        num_new_tokens -= 1
    if num_new_tokens == 1 and self.running:
        if request.has_encoder_inputs:
            self.encoder_cache_manager.free(request)
        break
"""

RULE = Rule(
    name="one-token-start",
    feature=CORE,
    file=SCHEDULER,
    edits=(before_admission(GUARD),),
    needs=(Contains(INIT, "self.has_mamba_layers"), Contains(INIT, "self.num_spec_tokens")),
)
