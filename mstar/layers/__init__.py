"""Sharded building blocks that the model families share. Activations are [tokens, ...], with no batch."""
