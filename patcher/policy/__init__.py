"""Prefill scheduling for vLLM. `vllm-prefill patch` copies this package into vllm/_prefill.

It uses only the standard library and what vLLM itself requires, and reaches the scheduler
through the objects that it is handed. Start reading at `guard`.
"""
