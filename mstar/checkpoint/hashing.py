"""Hashing a checkpoint in a folder. Stored jobs hold the result, so it must never change."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".npy", ".npz")
SAMPLE_BYTES = 2**16


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Match as the hub does: `*` crosses folders, and a trailing slash stands for a whole folder."""
    return any(fnmatchcase(name, f"{each}*" if each.endswith("/") else each) for each in patterns)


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
        with (folder / name).open("rb") as file:
            digest.update(f"{name} {os.fstat(file.fileno()).st_size}".encode())
            digest.update(b"".join(samples_of(file)))
    return digest.hexdigest()[:16]


def samples_of(file: BinaryIO) -> Iterator[bytes]:
    """Yield a file's beginning, middle and end, and the beginning of each of its tensors."""
    size = os.fstat(file.fileno()).st_size
    for offset in sorted({0, size // 2, max(0, size - SAMPLE_BYTES)}):
        yield os.pread(file.fileno(), SAMPLE_BYTES, offset)
    for start, end in _tensor_spans(file, size) if Path(file.name).suffix == ".safetensors" else ():
        yield os.pread(file.fileno(), min(256, end - start), start)


def _tensor_spans(file: BinaryIO, size: int) -> list[tuple[int, int]]:
    """Find every tensor, so that a fine-tune of a few changes the hash. The loader reports a bad header."""
    length = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
    try:
        header = json.loads(os.pread(file.fileno(), length, 8) if length < min(size, 2**27) else b"")
        spans = sorted(each["data_offsets"] for name, each in header.items() if name != "__metadata__")
        return [(8 + length + start, 8 + length + end) for start, end in spans if 0 <= start <= end <= size]
    except (ValueError, TypeError, KeyError, AttributeError):
        return []
