"""Checkpoints in a folder or on the Hugging Face hub."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from mstar.checkpoint import hub
from mstar.checkpoint.hashing import files_read, hash_files, readable_files
from mstar.config import ConfigError
from mstar.config.errors import name_value

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
REVISION = re.compile(r"(?!.*\.\.)\w[^\s~^:?*[\\]*")  # as git has it. The hub's cache makes a path of it


class Checkpoint(NamedTuple):
    folder: str
    repo: str | None = None  # set for a hub snapshot, whose weights may not be downloaded yet

    @property
    def name(self) -> str:
        """For clients, so without the path."""
        return f"{self.repo}@{Path(self.folder).name}" if self.repo else Path(self.folder).name

    def digest(self, small_files: Sequence[str]) -> str:
        """Hash the weights and the `small_files`. A README or a stray report leaves the result as it is."""
        folder = Path(self.folder)
        if not self.repo:
            return hash_files(folder, files_read(readable_files(folder), small_files))
        blobs = hub.blob_ids(folder) or {}
        read = [(name, blobs[name]) for name in files_read(sorted(blobs), small_files)]
        return hashlib.sha256(json.dumps(read or self.name).encode()).hexdigest()[:16]


def locate(source: str, small_files: Sequence[str], *, offline: bool = False) -> Checkpoint:
    """Resolve a folder, or a hub id with any `@revision`. From the hub, only `small_files` are fetched."""
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if folder.is_dir():
            _refuse_cache_entry(folder.resolve())
            return Checkpoint(str(folder.resolve()))
    except OSError as error:
        raise ConfigError(f"checkpoint: cannot read {name_value(source)}: {error.strerror}") from None
    repo, is_pinned, revision = source.partition("@")
    if folder.exists() or not HUB_ID.fullmatch(repo):
        cure = "; give the folder that holds this file" if folder.is_file() else ""
        raise ConfigError(
            f"checkpoint: {source!r} is neither a folder nor a hub id such as owner/name[@revision]{cure}"
        )
    if is_pinned and not REVISION.fullmatch(revision):
        raise ConfigError(f"checkpoint: in {source!r}, what follows the @ is not a branch, a tag or a commit")
    return Checkpoint(str(hub.find_snapshot(repo, revision or None, small_files, offline=offline)), repo)


def _refuse_cache_entry(folder: Path) -> None:
    """The hub's cache holds a checkpoint two levels below the folder that has its name."""
    entry = folder.parent if folder.name == "snapshots" else folder
    is_entry = entry.name.startswith("models--") or (entry / "refs").is_dir()
    if not is_entry or any(folder.glob("*.json")) or not (snapshots := sorted(entry.glob("snapshots/*"))):
        return
    with contextlib.suppress(OSError, ValueError):
        main = (entry / "refs/main").read_text().strip()
        snapshots.sort(key=lambda snapshot: snapshot.name != main)
    by_id = f", or {hub.repo_of(entry)} with --cache-dir {entry.parent}" * entry.name.startswith("models--")
    raise ConfigError(
        f"checkpoint: {folder} is the hub's cache of a checkpoint's revisions; give the snapshot "
        f"{snapshots[0]}{by_id}"
    )


def download(checkpoint: Checkpoint, files: Sequence[str], report: Callable[[int, int], None]) -> None:
    """Fetch `files` at the located revision, and call `report(bytes done, total bytes so far)`."""
    if checkpoint.repo and files:
        hub.download(checkpoint.repo, Path(checkpoint.folder), files, report)
