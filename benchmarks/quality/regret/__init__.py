"""How much worse than stock `adaptive` may be, and random set-ups on which to check it."""
