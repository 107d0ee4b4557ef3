"""Requests to a live OpenAI-compatible server. Needs the analysis extra."""
