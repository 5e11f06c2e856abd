"""The errors that `mstar.distributed` raises."""

from collections.abc import Iterable


class GroupStartupError(RuntimeError):
    """Groups did not start. `missing_ranks` lists who never arrived, and is empty if everyone did."""

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class CollectiveError(RuntimeError):
    """A collective failed, most often because a peer died or was late. The group must not be used again."""
