"""Lets a hybrid model's prompt reach an image that is waiting for the encoder cache.

Stock cuts the chunk at that image and then down to whole blocks. That can leave no tokens,
for ever, as the image before it is never finished and so never leaves the cache.
https://github.com/vllm-project/vllm/issues/40707
"""

from patcher.rewrite.edits import CORE, SCHEDULE, SCHEDULER, Action, Contains, Edit, Rule

SPLIT = "Scheduler._mamba_block_aligned_split"
FIRST_STATEMENT = (
    "_ = request.num_computed_tokens + num_new_local_computed_tokens + num_external_computed_tokens"
)

RULE = Rule(
    name="two-images",
    feature=CORE,
    fixed_in="0.28.0",
    file=SCHEDULER,
    edits=(
        # A block's state is saved only by a chunk that ends with the block, so the chunk
        # after a short one has to stop there.
        Edit(
            Action.INSERT_BEFORE,
            SPLIT,
            FIRST_STATEMENT,
            """
            if request.has_encoder_inputs:
                position = (
                    request.num_computed_tokens
                    + num_new_local_computed_tokens
                    + num_external_computed_tokens
                )
                to_block_end = -position % self.cache_config.block_size
                if 0 < to_block_end <= num_new_tokens and position < request.num_prompt_tokens:
                    return to_block_end
                stop = position + num_new_tokens + (1 if self.use_eagle else 0)
                if num_new_tokens < self.cache_config.block_size and any(
                    feature.mm_position.offset == stop for feature in request.mm_features
                ):
                    return num_new_tokens
            """,
        ),
    ),
    needs=(Contains(SPLIT, "self.use_eagle"),),
    upstream=(
        Contains(
            SCHEDULE,
            """
        while ...:
            ...
            if self.need_mamba_block_aligned_split: ...
            ...
            if request.has_encoder_inputs: ...
            ...
        """,
        ),
    ),
)
