"""A Python client for a running server. It needs httpx, and no torch."""

from mstar.client.client import MStarClient
from mstar.client.errors import JobFailed, MStarError, TimedOut, Unreachable
from mstar.client.results import (
    ActionChunk,
    AudioChunk,
    Chunk,
    GenerateResult,
    ImageChunk,
    TextChunk,
    VideoChunk,
)

__all__ = [
    "ActionChunk",
    "AudioChunk",
    "Chunk",
    "GenerateResult",
    "ImageChunk",
    "JobFailed",
    "MStarClient",
    "MStarError",
    "TextChunk",
    "TimedOut",
    "Unreachable",
    "VideoChunk",
]
