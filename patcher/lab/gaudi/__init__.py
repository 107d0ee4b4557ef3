"""Fits decode buckets for Intel Gaudi to a trace, and compares them with the plugin's own."""
