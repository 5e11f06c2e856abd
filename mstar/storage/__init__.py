"""The object store, which holds the large tensors that flows pass by handle, and the folders it lives in."""
