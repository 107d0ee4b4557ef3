"""Runs in the API server's process: what a request asks for, its refusal, and /metrics."""
