"""What `adaptive` can do besides ordering and sizing. No feature knows of another."""
