"""What outlives a rank: large tensors that flows pass by handle, and kept weights."""
