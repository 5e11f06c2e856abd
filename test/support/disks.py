"""Real disks that are small enough to fill, in a mount namespace."""

import contextlib
import errno
import shlex
import subprocess
from pathlib import Path

import pytest


def small_disks(*folders, size="6m"):
    """The start of a command that has one at each folder. Others see them only through `inside`."""
    mounts = [f"mount -t tmpfs -o size={size} none {shlex.quote(str(each))}" for each in folders]
    for each in folders:
        each.mkdir(exist_ok=True)
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace, in which to make a small disk")
    return command


def inside(process, folder):
    return Path(f"/proc/{process.pid}/root{folder}")


@contextlib.contextmanager
def filled(folder):
    """Yields what fills it again, after others have made room."""

    def fill():
        with (folder / "filler").open("ab", buffering=0) as file, pytest.raises(OSError) as full:
            while True:
                file.write(bytes(2**20))
        assert full.value.errno == errno.ENOSPC

    fill()
    try:
        yield fill
    finally:
        (folder / "filler").unlink(missing_ok=True)
