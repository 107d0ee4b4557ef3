"""Runs in the engine's process, around the policy: settings, live changes, outcomes, the trial."""
