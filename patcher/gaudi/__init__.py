"""Warm-up buckets for vLLM on Intel Gaudi, as the vllm-gaudi plugin reads them from a file."""
