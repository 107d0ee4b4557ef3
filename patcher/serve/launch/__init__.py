"""The command line and environment that `serve` execs, and the probe of the result."""
