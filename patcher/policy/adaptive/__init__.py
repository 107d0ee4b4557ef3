"""The `adaptive` policy. Start reading at `planner`."""
