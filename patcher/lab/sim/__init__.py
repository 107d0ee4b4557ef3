"""vLLM's real scheduler on a modelled clock. Only `run` and `worker` import vLLM."""
