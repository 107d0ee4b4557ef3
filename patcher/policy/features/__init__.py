"""What `adaptive` can do besides. Each is a subclass that `server.control` mixes in."""
