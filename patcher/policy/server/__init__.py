"""Settings, live changes, metrics, and the API server's half of targets and refusals."""
