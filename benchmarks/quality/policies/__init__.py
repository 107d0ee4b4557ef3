"""The policies against the best stock setting for each metric. Times are modelled."""
