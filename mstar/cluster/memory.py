"""How much more memory this process's children may take, under its cgroups' limits."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil


class Controller(NamedTuple):
    """The names in one version of cgroups."""

    name: str  # in /proc/self/cgroup, and of its folder
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # keys of memory.stat. Unlike "file" and "cache", they leave out shmem


CONTROLLERS = (
    Controller("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    Controller(
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def available_memory(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's available bytes, or the room under the tightest limit if that is less."""
    room: int = psutil.virtual_memory().available
    for controller in CONTROLLERS:
        for folder in _folders(controller, cgroups, own):
            for limit in controller.limits:
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    room = min(room, int((folder / limit).read_text()) - _in_use(controller, folder))
    return max(0, room)


def _folders(controller: Controller, cgroups: Path, own: Path) -> list[Path]:
    """From the root, which in a container is its own cgroup, down to this process's."""
    folders = [cgroups / controller.name]
    with contextlib.suppress(OSError, ValueError):
        for line in own.read_text().splitlines():
            _, names, path = line.split(":", 2)
            if controller.name in names.split(","):
                for part in Path(path.lstrip("/")).parts:
                    folders.append(folders[-1] / part)
    return folders


def _in_use(controller: Controller, folder: Path) -> int:
    """Without the page cache, which the kernel gives up as needed."""
    used = 0
    with contextlib.suppress(OSError, ValueError):
        used = int((folder / controller.usage).read_text())
        stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        used -= sum(int(stat.get(key, 0)) for key in controller.page_cache)
    return max(0, used)
