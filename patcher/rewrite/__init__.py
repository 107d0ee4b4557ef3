"""Rewrites an installed vLLM. Only `patterns` and `source` import libcst."""
