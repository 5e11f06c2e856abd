"""Hashing a checkpoint in a folder. Stored jobs hold the result, so it must never change."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from mstar.checkpoint.manifest import WEIGHT_SUFFIXES, matches


def files_read(names: Sequence[str], small_files: Sequence[str]) -> list[str]:
    """Select what a model reads. Beside safetensors, a file such as `optimizer.pt` is left from training."""
    weights = ".safetensors" if any(name.endswith(".safetensors") for name in names) else WEIGHT_SUFFIXES
    return [name for name in names if name.endswith(weights) or matches(name, small_files)]


def readable_files(folder: Path) -> list[str]:
    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and os.access(file, os.R_OK))
    return [name for file in files if not (name := file.relative_to(folder).as_posix()).startswith(".")]


def hash_files(folder: Path, names: Sequence[str]) -> str:
    """Hash the files' names and samples of their content, since a checkpoint is too large to read whole."""
    digest = hashlib.sha256()
    for name in names:
        file = folder / name
        size = file.stat().st_size
        digest.update(f"{name} {size}".encode())
        with file.open("rb") as content:
            for offset in sorted({0, size // 2, max(0, size - 2**16)}):
                content.seek(offset)
                digest.update(content.read(2**16))
            for start, end in _tensor_spans(content, size) if file.suffix == ".safetensors" else ():
                digest.update(os.pread(content.fileno(), min(256, end - start), start))
    return digest.hexdigest()[:16]


def _tensor_spans(file: BinaryIO, size: int) -> list[tuple[int, int]]:
    """Find every tensor, so that a fine-tune of a few changes the hash. The loader reports a bad header."""
    length = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
    try:
        header = json.loads(os.pread(file.fileno(), length, 8) if length < min(size, 2**27) else b"")
        spans = sorted(each["data_offsets"] for name, each in header.items() if name != "__metadata__")
        return [(8 + length + start, 8 + length + end) for start, end in spans if 0 <= start <= end <= size]
    except (ValueError, TypeError, KeyError, AttributeError):
        return []
