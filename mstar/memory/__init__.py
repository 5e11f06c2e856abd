"""Whether a deployment and its requests fit their devices, and which mesh to suggest."""
