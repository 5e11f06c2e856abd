"""Requests: admission, order, routing, batching, and what a fault means for each."""
