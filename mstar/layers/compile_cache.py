"""The folder in which torch keeps compiled code, for the next rank, generation or server."""

import contextlib
import hashlib
import re
import struct
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

from mstar import __version__
from mstar.config import ConfigError

CPU_INFO = Path("/proc/cpuinfo")
# Of a 64-bit ELF file: its magic number, and the offset, entry size and length of its table of sections.
ELF_HEADER = struct.Struct("=4s36xQ10xHH2x")


def prepare_cache(root: Path) -> Path:
    """A folder in `root` that can be written, and holds nothing half-built."""
    # torch's keys cover neither the code of custom ops nor what -march=native stands for.
    folder = root.absolute() / f"compiled-{__version__}-{_instruction_set()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _drop_unfinished(folder)
    except OSError as error:
        raise ConfigError(
            f"model_kwargs.compile: cannot write to {folder}: {error}; "
            "name a writable folder in MSTAR_CACHE_DIR"
        ) from None
    return folder


def _instruction_set() -> str:
    """Differs between hosts whose CPUs may not run each other's code."""
    features = re.search(
        rb"^(flags|Features)\s*:.*", CPU_INFO.read_bytes() if CPU_INFO.exists() else b"", re.M
    )
    return hashlib.sha256(features[0] if features else b"").hexdigest()[:8]


def _drop_unfinished(folder: Path) -> None:
    """torch links a library in place and trusts any that exists, so half of one would fail later ranks."""
    for library in folder.glob("*/*.so"):
        held_while_linking = FileLock(folder / "locks" / f"{library.name.split('.')[0]}.lock", timeout=0)
        with contextlib.suppress(Timeout, FileNotFoundError):
            if not _is_whole(library):
                with held_while_linking:
                    if not _is_whole(library):
                        library.unlink()


def _is_whole(library: Path) -> bool:
    """The linker writes the header last, which points to the end. Loading half a library would crash."""
    with library.open("rb") as file:
        header = file.read(ELF_HEADER.size).ljust(ELF_HEADER.size, b"\0")
    magic, offset, size, count = ELF_HEADER.unpack(header)
    return bool(magic == b"\x7fELF" and offset + size * count <= library.stat().st_size)
