# Waves of long prompts, around 27,000 tokens each: two are prefilled at a time.
format: 1
max_num_batched_tokens: 4096
max_num_seqs: 48
prefill_policy: slots
max_num_partial_prefills: 2
max_long_partial_prefills: 2
long_prefill_token_threshold: 24576
