"""What the policy reads of vLLM: requests, KV room, cache hits, alignment, releases."""
