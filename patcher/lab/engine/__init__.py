"""Fetches vLLM, prepares trees of it and builds its real scheduler without a GPU."""
