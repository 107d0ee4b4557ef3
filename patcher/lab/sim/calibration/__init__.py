"""Fits the cost model to measurements. Needs the analysis extra."""
