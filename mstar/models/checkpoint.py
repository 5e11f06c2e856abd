"""Checkpoints in a folder or on the Hugging Face hub."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mstar.config import ConfigError
from mstar.config.errors import name_value
from mstar.models import hub
from mstar.storage.manifest import WEIGHT_SUFFIXES, matches
from mstar.storage.weight_files import unreadable
from mstar.storage.weight_source import WeightSource

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
REVISION = re.compile(r"(?!.*\.\.)\w[^\s~^:?*[\\]*")  # as git has it. The hub's cache makes a path of it

# For a model's `small_files`.
INDEXES = "*.safetensors*.index.*json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


class Checkpoint(NamedTuple):
    folder: str
    repo: str | None = None  # set for a hub snapshot, whose weights may not be downloaded yet

    @property
    def name(self) -> str:
        """For clients, so without the path."""
        return f"{self.repo}@{Path(self.folder).name}" if self.repo else Path(self.folder).name

    def digest(self, small_files: Sequence[str]) -> str:
        """A hash of the weights and the `small_files`, which a README or a stray report leaves as it is."""
        folder = Path(self.folder)
        if not self.repo:
            return _sample(folder, _those_read(_readable_files(folder), small_files))
        blobs = hub.blob_ids(folder) or {}
        read = [(name, blobs[name]) for name in _those_read(sorted(blobs), small_files)]
        return hashlib.sha256(json.dumps(read or self.name).encode()).hexdigest()[:16]

    def fingerprint(self) -> str:
        """A hash to compare checkpoints across machines."""
        if self.repo:
            return self.name
        names = _readable_files(folder := Path(self.folder))
        return _sample(folder, [name for name in names if name.endswith((".json", ".jinja", ".safetensors"))])


def _those_read(names: Sequence[str], small_files: Sequence[str]) -> list[str]:
    """Beside safetensors, a file such as `optimizer.pt` is what training has left."""
    weights = ".safetensors" if any(name.endswith(".safetensors") for name in names) else WEIGHT_SUFFIXES
    return [name for name in names if name.endswith(weights) or matches(name, small_files)]


def _readable_files(folder: Path) -> list[str]:
    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and os.access(file, os.R_OK))
    return [name for file in files if not (name := file.relative_to(folder).as_posix()).startswith(".")]


def _sample(folder: Path, names: Sequence[str]) -> str:
    """It ignores the folder's own path, and reads only parts of large files."""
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
    """So that a fine-tune of a few tensors has another fingerprint. The loader reports a bad header."""
    length = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
    try:
        header = json.loads(os.pread(file.fileno(), length, 8) if length < min(size, 2**27) else b"")
        spans = sorted(each["data_offsets"] for name, each in header.items() if name != "__metadata__")
        return [(8 + length + start, 8 + length + end) for start, end in spans if 0 <= start <= end <= size]
    except (ValueError, TypeError, KeyError, AttributeError):
        return []


def read_json(file: Path) -> dict[str, Any]:
    """Read a JSON object from a checkpoint, or raise `ConfigError`.

    A node's constructor gets what the server's first start read.
    """
    source = WeightSource.current
    try:
        content = json.loads(source.read_small(file, file.read_bytes) if source else file.read_bytes())
    except ConfigError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        if isinstance(error, FileNotFoundError) and not file.is_symlink():
            raise ConfigError(f"checkpoint: {file} is missing; {_where_else(file)}") from None
        raise unreadable(file, error) from None
    if not isinstance(content, dict):
        raise ConfigError(f"checkpoint: {file} does not hold a JSON object")
    return content


def _where_else(file: Path) -> str:
    folder = file.parent
    if (folder / "adapter_config.json").exists():
        return "this is a PEFT adapter, so merge it into its base model with merge_and_unload() and save that"
    if any(folder.glob("*.gguf")):
        return "GGUF files are not served, so use the model's safetensors checkpoint"
    if (folder / "model_index.json").exists():
        return "this is a diffusers pipeline, so see that `model` names its family"
    if below := sorted(folder.glob(f"*/{file.name}")):
        return f"did you mean the folder {below[0].parent}?"
    return "use a folder as save_pretrained writes it"


def cache_folder() -> Path:
    """Where mstar keeps what it builds."""
    if chosen := os.environ.get("MSTAR_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mstar"
    except RuntimeError:
        raise ConfigError("this user has no home folder: name a writable folder in MSTAR_CACHE_DIR") from None


def build_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Create `folder` atomically with `build`, unless it exists. A file lock lets only one caller build."""
    if folder.is_dir():
        return
    from filelock import FileLock

    partial = folder.with_name(f"{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)  # left by a builder that was killed
                build(partial)
                partial.rename(folder)
    except OSError as error:
        raise ConfigError(
            f"checkpoint: cannot build {folder}: {error}; name a writable folder in MSTAR_CACHE_DIR"
        ) from None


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
