"""Taking a checkpoint's manifest, and finding the files that have changed since."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mstar.checkpoint.hashing import SAMPLE_BYTES, WEIGHT_SUFFIXES, matches, samples_of
from mstar.config import ConfigError
from mstar.protocol.manifest import Manifest, Signature, Stamp

INDEX_SUFFIXES = tuple(f"{suffix}.index.json" for suffix in WEIGHT_SUFFIXES)
# A node's `weight_files` may name any file, and asking would mean waiting for the node's imports.
MOST_UNKNOWN_FILES = 256

# Files up to this size, which has room for a tokenizer, are hashed whole, and larger ones by samples.
WHOLE_BYTES = 32 * 2**20
MOST_HASHED_BYTES = 128 * 2**20  # after that all are sampled, or many small shards would delay the start
MOST_NAMED = 8


class CheckpointChanged(ConfigError):
    """Files that a load needs are no longer those that the server started with."""


def take_manifest(folder: Path, small_files: Sequence[str]) -> Manifest:
    manifest, unknown, hashed = Manifest(str(folder), {}, {}), 0, 0
    for name in _walk(folder):
        is_index = name.endswith(INDEX_SUFFIXES)
        is_weights = name.endswith(WEIGHT_SUFFIXES)
        is_small = not is_index and matches(name, small_files)
        if not (is_index or is_weights or is_small) and (unknown := unknown + 1) > MOST_UNKNOWN_FILES:
            continue
        with contextlib.suppress(OSError):  # what cannot be read cannot be loaded either
            signature = sign(folder / name, WHOLE_BYTES if hashed < MOST_HASHED_BYTES else SAMPLE_BYTES)
            hashed += signature.stamp[1] * signature.is_whole
            (manifest.small_files if is_small else manifest.other_files)[name] = signature
    return manifest


def check_small_files(manifest: Manifest | None) -> None:
    """Raise `CheckpointChanged` if what `Model.open` reads has changed. A hub revision has no manifest."""
    if manifest:
        ManifestChecker(manifest).check(manifest.small_files)


def check_weight_files(manifest: Manifest | None) -> None:
    if manifest:
        ManifestChecker(manifest).check(
            name for name in manifest.other_files if name.endswith(WEIGHT_SUFFIXES)
        )


class ManifestChecker:
    """Compares files with a manifest. It opens a file only once something has touched it."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.signatures = manifest.small_files | manifest.other_files
        self._verified: dict[str, Stamp] = {}

    def path_of(self, name: str) -> Path:
        return Path(self.manifest.folder, name)

    def stamp(self, name: str) -> Stamp | None:
        try:
            return _stamp(self.path_of(name).stat())
        except OSError:
            return None

    def changed(self, names: Iterable[str]) -> list[str]:
        """Return the files in `names` that differ or are gone. One that was added later does not count."""
        return sorted(name for name in self.signatures.keys() & names if not self._is_same(name))

    def check(self, names: Iterable[str]) -> None:
        if not (changed := self.changed(names)):
            return
        named = [f"{path}{'' if path.exists() else ' (deleted)'}" for path in map(self.path_of, changed)]
        more = f" and {len(named) - MOST_NAMED} more" if named[MOST_NAMED:] else ""
        raise CheckpointChanged(
            f"checkpoint: {', '.join(named[:MOST_NAMED])}{more} changed after the server "
            "started, and loading now would give another model. Restart the server to serve the files as "
            "they are, or put the old ones back with their modification times (cp -p)."
        )

    def _is_same(self, name: str) -> bool:
        file, expected = self.path_of(name), self.signatures[name]
        try:
            if (stamp := _stamp(file.stat())) in (expected.stamp, self._verified.get(name)):
                return True
            if not expected.is_same_content(sign(file, expected.stamp[1] * expected.is_whole)):
                return False
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        # Any other error, such as a network volume's, may pass, and so is an ordinary fault.
        self._verified[name] = stamp
        return True


def sign(file: Path, whole_bytes: int) -> Signature:
    """A file of more than `whole_bytes` is only sampled."""
    with file.open("rb", buffering=0) as content:
        stat = os.fstat(content.fileno())
        if stat.st_size <= whole_bytes:
            return Signature(hashlib.sha256(content.readall()).hexdigest(), True, _stamp(stat))
        return Signature(hashlib.sha256(b"".join(samples_of(content))).hexdigest(), False, _stamp(stat))


def _stamp(stat: os.stat_result) -> Stamp:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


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
