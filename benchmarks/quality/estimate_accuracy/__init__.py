"""Fit the data-sheet estimate to real closed-loop runs, and say how far it misses."""
