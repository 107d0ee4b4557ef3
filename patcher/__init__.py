"""Keep one long prompt from stalling vLLM, without a fork."""

__version__ = "0.3.0"
