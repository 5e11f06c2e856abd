"""What must hold between the fields of `node_groups`.

A rule runs on whatever could be read, so that one fault does not hide the others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self, TypeVar

from mstar.config.errors import MOST_FAULTS, Fault
from mstar.config.spellings import is_empty, read_count, read_names, read_ranks

T = TypeVar("T")

MAX_ENTRIES = 1024
MAX_PLACES = 65536  # the lengths of all `ranks` together
MOST_NAMED = 8


class Entry(NamedTuple):
    """An entry of `node_groups`, with None for each field that cannot be read."""

    node_names: list[str] | None
    ranks: list[int] | None
    tp_size: int | None
    sp_size: int | None
    graph_walks: list[str] | None  # empty for every walk
    min_sp_size: int | None = None
    cfg_size: int | None = 1

    @classmethod
    def of(cls, entry: object) -> Self:
        fields: Mapping[str, Any] = entry if isinstance(entry, Mapping) else getattr(entry, "__dict__", {})

        def read(name: str, reader: Callable[[object], T], default: T | None = None) -> T | None:
            try:
                return default if is_empty(fields.get(name)) or fields[name] == [] else reader(fields[name])
            except ValueError:
                return None

        return cls(
            read("node_names", read_names),
            read("ranks", read_ranks),
            read("tp_size", lambda value: read_count(value, 1), 1),
            read("sp_size", lambda value: read_count(value, 1), 1),
            read("graph_walks", read_names, list[str]()),
            read("min_sp_size", lambda value: read_count(value, 1)),
            read("cfg_size", lambda value: read_count(value, 1), 1),
        )


def read_entries(value: object) -> list[Any]:
    """The list of entries, of which there may be one without a list, held to the limits."""
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if not entries or is_empty(value) or isinstance(value, str | int | float):
        raise ValueError("give at least one entry, as in [{node_names: [dit], ranks: [0]}]")
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"there are {len(entries)} entries and the limit is {MAX_ENTRIES}")
    places = 0
    for entry in entries:
        places += len(Entry.of(entry).ranks or ())
        if places > MAX_PLACES:
            raise ValueError(f"the entries together list more than the limit of {MAX_PLACES} ranks")
    return entries


def entry_faults(entry: Entry) -> Iterator[Fault]:
    """Paths start at the entry."""
    if entry.min_sp_size and entry.sp_size and entry.min_sp_size > entry.sp_size:
        message = f"{entry.min_sp_size} is more than sp_size {entry.sp_size}; give 1 to {entry.sp_size}"
        yield Fault(("min_sp_size",), message, (("sp_size",),))
    if (entry.cfg_size or 1) > 2:
        yield Fault(("cfg_size",), f"{entry.cfg_size} is more than the 2 passes of guidance; give 1 or 2")
    if entry.ranks is None:
        return
    if repeated := [rank for rank, times in Counter(entry.ranks).items() if times > 1]:
        yield Fault(("ranks",), f"the list repeats {_name_ranks(repeated)}; list each rank once")
    sizes = {"cfg_size": 2} if entry.cfg_size == 2 else {}
    sizes |= {"tp_size": entry.tp_size or 0, "sp_size": entry.sp_size or 0}
    if (block := math.prod(sizes.values())) and len(entry.ranks) % block:
        product = " x ".join(f"{name} {size}" for name, size in sizes.items())
        count = "1 rank does" if len(entry.ranks) == 1 else f"{len(entry.ranks)} ranks do"
        yield Fault(
            ("ranks",),
            f"{count} not divide by {product} = {block}; "
            f"list a multiple of {block} ranks, or change the sizes",
            tuple((name,) for name in sizes),
        )


def mesh_faults(entries: Sequence[Entry]) -> Iterator[Fault]:
    """Paths start at the list of entries."""
    yield from _gap(entries)
    yield from islice(_two_meshes(entries), MOST_FAULTS)


def _gap(entries: Sequence[Entry]) -> Iterator[Fault]:
    lists = [entry.ranks for entry in entries if entry.ranks]
    if not lists or len(lists) < len(entries):  # the unread list may be the one that fills the gap
        return
    used = set().union(*lists)
    if unused := [rank for rank in range(max(used)) if rank not in used]:
        beyond = min(rank for rank in used if rank > unused[0])
        yield Fault(
            (next(at for at, ranks in enumerate(lists) if beyond in ranks), "ranks"),
            f"there is a gap: rank {max(used)} is used, but no entry has {_name_ranks(unused)}; number the "
            "ranks from 0 without a gap (they are workers, and --gpus picks their devices)",
            tuple((at, "ranks") for at in range(len(lists))),
        )


def _two_meshes(entries: Sequence[Entry]) -> Iterator[Fault]:
    # The earlier entries that have a node, a rank or a walk, as bits: to compare all pairs would take long.
    having: dict[tuple[str, object], int] = defaultdict(int)

    def sharing(at: int, kind: str, values: Iterable[object]) -> int:
        """The earlier entries with any of `values`, which it notes as those of the entry `at`."""
        found = 0
        for value in values:
            found |= having[kind, value]
            having[kind, value] |= 1 << at
        return found & ~(1 << at)

    in_every_walk = 0
    for at, entry in enumerate(entries):
        if entry.node_names is None or entry.ranks is None or entry.graph_walks is None:
            continue
        rivals = sharing(at, "rank", entry.ranks)
        if entry.graph_walks:
            rivals &= in_every_walk | sharing(at, "walk", entry.graph_walks)
        else:
            in_every_walk |= 1 << at
        for node in entry.node_names:
            if others := rivals & sharing(at, "node", [node]):
                other = (others & -others).bit_length() - 1  # the first
                shared = sorted(set(entry.ranks).intersection(entries[other].ranks or ()))
                yield Fault(
                    (at, "ranks"),
                    f"{node} is given two meshes on {_name_ranks(shared)}, here and in "
                    f"node_groups[{other}]; remove it from one entry, or give the two entries different "
                    "ranks or graph_walks that share no name",
                    tuple((each, field) for each in (at, other) for field in ("ranks", "node_names")),
                )


def _name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - MOST_NAMED} more" if len(ranks) > MOST_NAMED else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:MOST_NAMED]) + more
