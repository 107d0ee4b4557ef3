"""The guard's half in the API server's process."""
