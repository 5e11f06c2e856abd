"""Taking a checkpoint's manifest, and finding the files that have changed since."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from mstar.config import ConfigError
from mstar.protocol.manifest import Manifest, Signature

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".npy", ".npz")
INDEX_SUFFIXES = tuple(f"{suffix}.index.json" for suffix in WEIGHT_SUFFIXES)
# A node's `weight_files` may name any file, and asking would mean waiting for the node's imports.
MOST_UNKNOWN_FILES = 256

WHOLE_TEXT_BYTES = 32 * 2**20  # room for a tokenizer
WHOLE_BYTES = 2**20
SAMPLES = 8
SAMPLE_BYTES = 2**15
MOST_NAMED = 8


class CheckpointChanged(ConfigError):
    """Files that a load needs are no longer those that the server started with."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    """As the hub matches: `*` crosses folders, and a trailing slash stands for a whole folder."""
    return any(fnmatchcase(name, f"{each}*" if each.endswith("/") else each) for each in patterns)


def take_manifest(folder: Path, small_files: Sequence[str]) -> Manifest:
    manifest, unknown = Manifest(str(folder), {}, {}), 0
    for name in _walk(folder):
        is_index = name.endswith(INDEX_SUFFIXES)
        is_weights = name.endswith(WEIGHT_SUFFIXES)
        is_small = not is_index and matches(name, small_files)
        if not (is_index or is_weights or is_small) and (unknown := unknown + 1) > MOST_UNKNOWN_FILES:
            continue
        with contextlib.suppress(OSError):  # what cannot be read cannot be loaded either
            limit = WHOLE_TEXT_BYTES if is_small or is_index else WHOLE_BYTES
            signature = _sign(folder / name, is_whole=(folder / name).stat().st_size <= limit)
            (manifest.small_files if is_small else manifest.other_files)[name] = signature
    return manifest


def check_small_files(manifest: Manifest | None) -> None:
    """Raise `CheckpointChanged` if what `Model.open` reads has changed. A hub revision has no manifest."""
    if manifest:
        ManifestChecker(manifest).check(manifest.small_files)


class ManifestChecker:
    """Compares files with a manifest. It hashes a file again only once something has touched it."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.signatures = manifest.small_files | manifest.other_files
        self._verified: dict[str, tuple[int, ...]] = {}

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that differ or are gone. A file that was added later is not among them."""
        return sorted(name for name in self.signatures.keys() & names if not self._is_same(name))

    def check(self, names: Iterable[str]) -> None:
        if not (changed := self.changed(names)):
            return
        folder = Path(self.manifest.folder)
        named = [name if os.access(folder / name, os.F_OK) else f"{name} (deleted)" for name in changed]
        more = f" and {len(named) - MOST_NAMED} more" if named[MOST_NAMED:] else ""
        raise CheckpointChanged(
            f"checkpoint: {', '.join(named[:MOST_NAMED])}{more} in {folder} changed after the server "
            "started, and loading now would give another model. Restart the server to serve the files as "
            "they are, or put the old ones back with their modification times (cp -p)."
        )

    def _is_same(self, name: str) -> bool:
        file, expected = Path(self.manifest.folder, name), self.signatures[name]
        try:
            stat = file.stat()
            state = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            if self._verified.get(name) == state:
                return True
            if stat.st_size != expected.size or _sign(file, is_whole=expected.mtime_ns is None) != expected:
                return False
        except (FileNotFoundError, NotADirectoryError):
            return False
        # Any other error, such as a network volume's, may pass, and so is an ordinary fault.
        self._verified[name] = state
        return True


def _sign(file: Path, *, is_whole: bool) -> Signature:
    with file.open("rb", buffering=0) as content:
        stat = os.fstat(content.fileno())
        if is_whole:
            return Signature(stat.st_size, hashlib.sha256(content.readall()).hexdigest(), None)
        digest, last = hashlib.sha256(), max(0, stat.st_size - SAMPLE_BYTES)
        for sample in range(SAMPLES):
            digest.update(os.pread(content.fileno(), SAMPLE_BYTES, last * sample // (SAMPLES - 1)))
        return Signature(stat.st_size, digest.hexdigest(), stat.st_mtime_ns)


def _walk(root: Path) -> Iterator[str]:
    """The files that are not hidden, the shallowest first. Links are followed, but not in circles."""
    folders: deque[tuple[Path, tuple[Path, ...]]] = deque([(root, ())])
    while folders:
        folder, above = folders.popleft()
        try:
            real = folder.resolve()
            is_circle = any(each.is_relative_to(real) for each in above)
            paths = [] if is_circle else sorted(folder.iterdir())
        except OSError:
            continue
        for path in paths:
            if path.name.startswith(".") or not path.name.isprintable():
                continue
            with contextlib.suppress(OSError):
                if path.is_dir():
                    folders.append((path, (*above, real)))
                elif path.is_file():
                    yield path.relative_to(root).as_posix()
