"""Loading a rank's nodes so that they get the weights that the server started with, or none."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from mstar.checkpoint.hashing import WEIGHT_SUFFIXES, matches
from mstar.checkpoint.kept.file_record import FileRecord
from mstar.checkpoint.kept.open_watch import watch_opens
from mstar.checkpoint.kept.weight_source import WeightSource
from mstar.checkpoint.kept.weight_store import WeightStore
from mstar.checkpoint.manifest import INDEX_SUFFIXES
from mstar.config import DeploymentConfig
from mstar.models import Node, NodeContext
from mstar.protocol.template import RankSetup

log = logging.getLogger("mstar.weights")

ANY_WEIGHTS = tuple(f"*{suffix}" for suffix in WEIGHT_SUFFIXES + INDEX_SUFFIXES)


def open_source(setup: RankSetup, config: DeploymentConfig) -> WeightSource:
    prepared, store = setup.fork.prepared, None
    if setup.host.weight_store and prepared.kept_capacity:
        store = WeightStore(setup.host.weight_store, config.startup_timeout_s)
        try:
            store.attach(setup.rank)
        except OSError as error:  # such as `ulimit -f`, which counts a memfd as a file
            log.warning("no weights are kept, so a recovery will read them from disk: %s", error)
            store = None
    folder = Path(prepared.checkpoint[0]) if prepared.checkpoint else None
    assert setup.host.file_record is not None
    record = FileRecord(setup.host.file_record)
    return WeightSource(folder, prepared.manifest, record, prepared.time_ns, store, prepared.kept_capacity)


def load_nodes(
    source: WeightSource, classes: Mapping[str, type[Node]], context_of: Callable[[str], NodeContext]
) -> dict[str, Node]:
    """Raises `CheckpointChanged` if a node may have read a file that has changed."""
    # Not inherited, since a subclass may read what its base does not.
    own_readers = [node for node in classes.values() if not vars(node).get("reads_only_through_mstar")]
    nodes = {}
    WeightSource.current = source
    try:
        with _checking_own_reads(source, own_readers) if own_readers else contextlib.nullcontext():
            for name, node in classes.items():
                context = context_of(name)
                nodes[name] = node(context)
                context.advance()
    finally:
        WeightSource.current = None  # what a step loads, such as an adapter, is meant to be read anew
        if source.refusal:
            raise source.refusal
    if source.store:
        source.store.finish_load()
    return nodes


@contextlib.contextmanager
def _checking_own_reads(source: WeightSource, nodes: Collection[type[Node]]) -> Iterator[None]:
    """Check the files that `nodes` may have read, or missed, past `Weights` and `read_json`."""
    checker = source.checker
    known = checker.manifest.small_files.keys() | source.recorded_files()
    named = [pattern for node in nodes for pattern in node.weight_files or ANY_WEIGHTS]
    expected = {name for name in checker.signatures if name in known or matches(name, named)}
    possible = expected | {name for name in checker.signatures if matches(name, ANY_WEIGHTS)}
    before = {name: checker.stamp(name) for name in possible}
    deleted = {name for name in expected if not before[name]}
    touched = [name for name, stamp in before.items() if stamp and stamp != checker.signatures[name].stamp]

    with watch_opens({name: checker.path_of(name) for name in touched}) as opened:

        def check(*, has_missed_a_file: bool) -> None:
            unwatched = {name for name in expected if checker.stamp(name) != before[name]}
            # A node may pass over a missing file in silence, unless it is one that mstar loads for it.
            missed = deleted if has_missed_a_file else deleted - source.recorded_files()
            checker.check(opened() | unwatched | missed)

        try:
            yield
        except Exception as error:  # a change explains the error better than the error does
            check(has_missed_a_file=any(isinstance(each, FileNotFoundError) for each in _causes(error)))
            raise
        check(has_missed_a_file=False)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
