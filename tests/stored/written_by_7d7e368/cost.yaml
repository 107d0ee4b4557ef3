format: 2
name: a curve
cost:
  step_overhead_ms: 1.5
  weight_read_ms: 0.0
  per_token_us: 0.0
  per_attention_pair_ns: 1.2
  per_cached_token_ns: 34.0
  mixed_step_per_context_token_ns: 0.0
  front_end_per_token_us: 0.0
  request_latency_ms: 0.0
  serial_per_token_us: 0.0
  per_request_us: 0.0
  expert_read_ms: 0.0
  expert_read_per_token_us: 0.0
  step_ms_by_tokens:
    1: 3.0
    16: 12.0
    512: 25.0
    8192: 100.0
shape:
  max_model_len: 130000
  kv_tokens: 130000
  block_size: 16
  hybrid: false
vllm_defaults:
  max_num_batched_tokens: 8192
  max_num_seqs: 256
host_tier:
  kv_bytes_per_token: 131072
  host_link_gb_per_s: 25.0
source: {}
fit_error: {}
