"""The scheduling knobs: their table, their profiles, and which value wins."""
