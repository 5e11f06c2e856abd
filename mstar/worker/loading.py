"""Loading a rank's nodes so that they get the weights that the server started with, or none."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from posixpath import dirname

from mstar.config import ConfigError, DeploymentConfig
from mstar.models import Node, NodeContext
from mstar.models.registry import import_class, model_class
from mstar.protocol.template import RankSetup
from mstar.storage.manifest import INDEX_SUFFIXES, WEIGHT_SUFFIXES, matches
from mstar.storage.weight_source import WeightSource
from mstar.storage.weight_store import WeightStore


def open_source(setup: RankSetup, config: DeploymentConfig) -> WeightSource | None:
    prepared, store = setup.fork.prepared, None
    if not prepared.checkpoint:
        return None
    if setup.host.weight_store and prepared.kept_capacity:
        store = WeightStore(setup.host.weight_store, config.startup_timeout_s, prepared.kept_capacity)
        store.attach(setup.rank)
    return WeightSource(Path(prepared.checkpoint[0]), prepared.manifest, store)


def _build(node: type[Node], context: NodeContext) -> Node:
    built = node(context)
    context.advance()
    return built


class NodeLoader:
    def __init__(self, source: WeightSource | None, model: str, classes: Mapping[str, type[Node]]) -> None:
        self._source = source
        self._model = model
        self._classes = classes
        manifest = source.checker.manifest if source and source.checker else None
        self._small_files = set(manifest.small_files if manifest else ())
        self._other_files = set(manifest.other_files if manifest else ())

    def load(self, context_of: Callable[[str], NodeContext]) -> dict[str, Node]:
        """Raises `CheckpointChanged` if a node may have read a file that has changed."""
        WeightSource.current = source = self._source
        if not source:
            return {name: _build(node, context_of(name)) for name, node in self._classes.items()}
        self._check(source, () if source.store else self._classes.values(), set())
        nodes, claimed = {}, set[str]()
        for name, node in self._classes.items():
            source.claimed = set()
            try:
                nodes[name] = _build(node, context_of(name))
            except Exception:  # a change explains the error better than the error does
                self._check(source, [node], source.claimed | (set() if node.weight_files else claimed))
                raise
            self._check(source, [node] if node.weight_files else [], source.claimed)
            claimed |= source.claimed
        # Only now for nodes that name no files, as they may have none: another node may claim them all.
        self._check(source, [node for node in self._classes.values() if not node.weight_files], claimed)
        if source.store:
            source.store.finish_load()
        return nodes

    def _check(self, source: WeightSource, nodes: Iterable[type[Node]], claimed: set[str]) -> None:
        """Check the small files, and the weight files of `nodes` that were not wholly served by the store."""
        suspects = {name for node in nodes for name in self._files_of(source, node, claimed)}
        source.check(self._small_files | source.read_from_disk | suspects)

    def _files_of(self, source: WeightSource, node: type[Node], claimed: set[str]) -> set[str]:
        """The files that `node` may have read in its own way."""
        if node.weight_files:
            return self._matching(node.weight_files) - claimed
        files = self._matching([f"*{suffix}" for suffix in WEIGHT_SUFFIXES]) - claimed
        if source.checker and source.checker.changed(files):  # only then are the imports worth their time
            for path in model_class(self._model).nodes.values():
                with contextlib.suppress(ConfigError):
                    files -= self._matching(import_class(path, Node).weight_files)
        return files

    def _matching(self, patterns: Collection[str]) -> set[str]:
        """Weight files, and the indexes beside them."""
        files = {name for name in self._other_files if matches(name, patterns)}
        folders = set(map(dirname, files))
        return files | {
            name for name in self._other_files if name.endswith(INDEX_SUFFIXES) and dirname(name) in folders
        }
