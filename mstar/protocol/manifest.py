"""The manifest of a checkpoint folder: what its files were when the host was prepared."""

from msgspec import Struct


class Signature(Struct, frozen=True):
    """It has no ctime or inode, which change when Kubernetes sets the mode of a volume's files."""

    size: int
    digest: str
    mtime_ns: int | None  # only where the digest is of samples, and not of the whole file


class Manifest(Struct, frozen=True):
    """Files go by their path within `folder`."""

    folder: str
    small_files: dict[str, Signature]  # the model's `small_files`, but for the indexes of weight files
    other_files: dict[str, Signature]  # each counts only on a rank that takes weights from it
