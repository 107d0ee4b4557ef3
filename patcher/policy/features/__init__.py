"""What `adaptive` can do besides. Each is a subclass that `full` mixes in."""
