# Agents that resend a growing history: `adaptive`, and cached sessions keep their place.
# When the cache is full, a prompt that misses it may wait up to max_cold_wait_s.
format: 1
prefill_policy: adaptive
max_cold_wait_s: 360
