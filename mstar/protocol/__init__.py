"""What the conductor, the hosts and the workers say to each other. msgpack, never pickle."""
