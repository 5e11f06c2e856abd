"""One way to name ranks in messages."""

from collections.abc import Iterable

MOST_NAMED = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """ "rank 0, rank 2 and rank 3": each in full, so that a search for "rank 2" finds it."""
    names = [f"rank {rank}" for rank in sorted(set(ranks))]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED:] = [f"{len(names) - MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
