# Least work first, in steps sized to the target. Set the target; the rest can stay.
format: 1
max_num_batched_tokens: 16384
max_num_seqs: 256
prefill_policy: adaptive
target_itl_ms: 50
