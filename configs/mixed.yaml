# Short and long prompts together: long ones take turns in one slot, so short ones pass them.
format: 1
max_num_batched_tokens: 4096
max_num_seqs: 64
prefill_policy: slots
max_num_partial_prefills: 4
max_long_partial_prefills: 1
long_prefill_token_threshold: 4096
