"""Checkpoints in a folder or on the Hugging Face hub."""

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mstar.config import ConfigError
from mstar.storage.manifest import matches
from mstar.storage.weight_source import WeightSource

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
REVISION = re.compile(r"(?!.*\.\.)\w[^\s~^:?*[\\]*")  # as git has it. The hub's cache makes a path of it


class Checkpoint(NamedTuple):
    folder: str
    repo: str | None = None  # set for a hub snapshot, whose weights may not be downloaded yet

    def fingerprint(self) -> str:
        """A hash to compare checkpoints across machines. It ignores the path and samples large files."""
        folder = Path(self.folder)
        if self.repo:
            return f"{self.repo}@{folder.name}"
        digest = hashlib.sha256()
        for file in sorted(folder.rglob("*")):
            name = file.relative_to(folder).as_posix()
            if (
                file.suffix in (".json", ".jinja", ".safetensors")
                and not name.startswith(".")
                and file.is_file()
            ):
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
    except FileNotFoundError:
        raise ConfigError(
            f"checkpoint: {file} is missing; use a folder as save_pretrained writes it"
        ) from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"checkpoint: cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"checkpoint: {file} does not hold a JSON object")
    return content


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
    folder = Path(source).expanduser()
    if folder.is_dir():
        return Checkpoint(str(folder.resolve()))
    repo, is_pinned, revision = source.partition("@")
    if folder.exists() or not HUB_ID.fullmatch(repo):
        raise ConfigError(
            f"checkpoint: {source!r} is neither a folder nor a hub id such as owner/name[@revision]"
        )
    if is_pinned and not REVISION.fullmatch(revision):
        raise ConfigError(f"checkpoint: in {source!r}, what follows the @ is not a branch, a tag or a commit")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        snapshot = snapshot_download(
            repo,
            revision=revision or None,
            allow_patterns=list(small_files),
            local_files_only=offline,
            tqdm_class=_silent_bar(None),
        )
    except RevisionNotFoundError:
        raise ConfigError(f"checkpoint: {repo} has no branch, tag or commit {revision or 'main'!r}") from None
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ConfigError(
            f"checkpoint: {source!r} is no folder here, and the hub did not give it: {cause}"
        ) from None
    return Checkpoint(snapshot, repo)


def download(checkpoint: Checkpoint, files: Sequence[str], report: Callable[[int, int], None]) -> None:
    """Fetch `files` at the located revision, and call `report(bytes done, total bytes so far)`."""
    if checkpoint.repo and files:
        from huggingface_hub import snapshot_download

        revision = Path(checkpoint.folder).name
        snapshot_download(
            checkpoint.repo, revision=revision, allow_patterns=list(files), tqdm_class=_silent_bar(report)
        )


def download_once(
    checkpoint: Checkpoint, files: Sequence[str], report: Callable[[int, int], None], notes: Path
) -> None:
    """As `download`, which asks the hub even for what is cached. A recovery must not wait for the hub."""
    folder, note = Path(checkpoint.folder), notes / hashlib.sha256(repr(list(files)).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if all((folder / name).exists() for name in json.loads(note.read_bytes())):
            return
    download(checkpoint, files, report)
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    notes.mkdir(exist_ok=True)
    note.write_text(json.dumps([name for name in names if matches(name, files)]))


def _silent_bar(report: Callable[[int, int], None] | None) -> Any:
    from tqdm import tqdm

    done = 0

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            nonlocal done
            if report and self.unit == "B" and self.total:
                # The hub keeps one bar for bytes received and one for bytes written, and either may lag.
                done = max(done, int(self.n))
                report(done, max(done, int(self.total)))

    return Bar
