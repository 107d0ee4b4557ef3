"""The decode buckets that a Gaudi server is started with."""
