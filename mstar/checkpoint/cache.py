"""The folder for what mstar builds itself, such as the tiny checkpoint and compiled code."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from mstar.config import ConfigError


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
