"""Kept weights: the slices that a host holds, so that new ranks need not read the checkpoint."""
