"""Cosmos3: text-to-image, text-to-video and image-to-video."""
