"""Stands between vLLM and everything else of ours, and takes the way back to stock.

vLLM calls nothing but this package. It decides nothing, and calls the rest only inside `try`.
As nothing guards the guard, it reads no more of vLLM than `patch` has checked for.
"""
