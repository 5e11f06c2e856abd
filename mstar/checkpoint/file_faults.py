"""What stands in a file's place when a checkpoint was cloned or copied badly."""

from pathlib import Path

LFS_POINTER = b"version https://git-lfs."


def file_fault(file: Path) -> str | None:
    """The cause and the cure, or None if `file` may well be what its name says."""
    try:
        if file.is_file():
            with file.open("rb") as content:
                start = content.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                return "it is a git-lfs pointer, and not the file itself; run `git lfs pull` in that clone"
            return None if start else "it is empty; download or copy it again"
        if file.exists():  # reading a pipe would never end
            return "it is not a regular file"
        if file.is_symlink():
            return (
                f"it is a link to {file.readlink()}, which is not there; the hub's cache keeps the contents "
                "in blobs/, so mount or copy its whole models--* folder, or copy the snapshot with `cp -rL`"
            )
    except OSError as error:
        return f"{error.strerror}; see that this user may read it"
    return "it is missing; download or copy it again"
