"""A child of vLLM's logger, so that its format and level apply."""

import logging

logger = logging.getLogger("vllm.prefill")
