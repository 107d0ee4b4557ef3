format: 1
name: a-model (recorded)
cost:
  step_overhead_ms: 1.501
  weight_read_ms: 5.698
  per_token_us: 24.6
  per_attention_pair_ns: 1.05
  per_cached_token_ns: 47.16
  mixed_step_per_context_token_ns: 0.0
  front_end_per_token_us: 0.4556
  request_latency_ms: 0.03907
  serial_per_token_us: 0.0
  per_request_us: 0.1196
  expert_read_ms: 0.0
  expert_read_per_token_us: 0.0
shape:
  max_model_len: 131072
  kv_tokens: 200016
  block_size: 16
  hybrid: false
vllm_defaults:
  max_num_batched_tokens: 2048
  max_num_seqs: 128
host_tier:
  kv_bytes_per_token: 8
  host_link_gb_per_s: 25.0
source:
  method: recording
  model: a-model
  measurements: 60, of prompts up to 6000 tokens
fit_error:
  prefill: 0.0
  decode: 0.0
