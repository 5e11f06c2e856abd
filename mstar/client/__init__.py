"""A Python client for a running server. It needs httpx, and no torch."""

from mstar.client.client import MStarClient
from mstar.client.errors import JobFailed, MStarError, TimedOut, Unreachable
from mstar.client.results import (
    ActionChunk,
    AudioChunk,
    Chunk,
    GenerateResult,
    ImageChunk,
    MediaFile,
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
    "MediaFile",
    "TextChunk",
    "TimedOut",
    "Unreachable",
    "VideoChunk",
]
