"""Prefill scheduling for vLLM. `vllm-prefill patch` copies this package into vllm/_prefill.

It uses the standard library only, and reaches vLLM through the objects it is handed.
"""
