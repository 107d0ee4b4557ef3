"""Find the smallest fleet of each GPU that meets latency targets."""
