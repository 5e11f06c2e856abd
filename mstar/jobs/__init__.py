"""Durable jobs: the store that outlives a server, and the runner that works through it."""
