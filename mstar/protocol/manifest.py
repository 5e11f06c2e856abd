"""The manifest of a checkpoint folder: what its files were when the host was prepared."""

from msgspec import Struct

Stamp = tuple[int, int, int, int]  # inode, size, mtime and ctime


class Signature(Struct, frozen=True):
    digest: str
    is_whole: bool  # or else the digest is of samples
    stamp: Stamp

    def is_same_content(self, other: "Signature") -> bool:
        """Not by ctime or inode, which change when Kubernetes sets the mode of a volume's files."""
        (_, size, mtime, _), (_, other_size, other_mtime, _) = self.stamp, other.stamp
        return (self.digest, size) == (other.digest, other_size) and (self.is_whole or mtime == other_mtime)


class Manifest(Struct, frozen=True):
    """Files go by their path within `folder`."""

    folder: str
    small_files: dict[str, Signature]  # the model's `small_files`, but for the indexes of weight files
    other_files: dict[str, Signature]  # each counts only on a rank that takes weights from it
