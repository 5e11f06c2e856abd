"""The one look at a checkpoint's files, which each host takes before it starts any rank."""

import functools
import glob
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from mstar.checkpoint import hub
from mstar.checkpoint.adapters import refuse_adapter_files
from mstar.checkpoint.hashing import matches
from mstar.checkpoint.locate import Checkpoint
from mstar.checkpoint.weight_files import (
    CheckpointError,
    Entry,
    choose_entry,
    entries_among,
    file_fault,
    names_in,
    read_index,
    read_tensor_names,
    unreadable,
)
from mstar.config import ConfigError
from mstar.models.model import Model, WeightSet

log = logging.getLogger("mstar.checkpoint")

# A reader goes on without these, and then the text is another.
DECISIVE_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def inspect_checkpoint(
    model: Model[Any], checkpoint: Checkpoint, nodes: Collection[str]
) -> dict[str, list[str]]:
    """Raise `ConfigError` for a file that this host's `nodes` could not load. Returns each node's weights.

    They are patterns for the hub, and cover the other nodes too, which an edit of the config may move here.
    """
    sets = model.weight_sets(Path(checkpoint.folder))
    if not sets:  # then any of its small files may be one that it never reads
        return {}
    inspection = Inspection(checkpoint, model.small_files)
    inspection.check_small_files()
    needed = {each for node in nodes for each in sets.get(node, ())}
    files = {each: inspection.check(each) for each in sorted(needed)}
    try:
        inspection.check_for_adapters(files)
    except CheckpointError as error:
        if not model.config.adapters:  # an operator who names some knows of them
            if not model.ignores_adapter_files:
                raise
            log.warning("the base model is served, as from_pretrained would load it: %s", error)
    return {
        node: [glob.escape(name) for each in own for name in files.get(each) or inspection.guess(each)]
        for node, own in sets.items()
    }


class Inspection:
    """Checks a checkpoint's files, which it names by their paths within the checkpoint."""

    def __init__(self, checkpoint: Checkpoint, small_files: Sequence[str]) -> None:
        self._root, self._repo, self._small_files = Path(checkpoint.folder), checkpoint.repo, small_files

    def check_small_files(self) -> None:
        """A reader would take a broken link for an optional file that is absent."""
        for pattern in self._small_files:
            folder, _, name = pattern.rpartition("/")
            for file in (self._root / folder / each for each in sorted(names_in(self._root / folder))):
                is_read = file.match(name or "*") and ".index." not in file.name and file.name[0] != "."
                if is_read and (fault := file_fault(file)):
                    raise unreadable(file, fault)
        for name in hub.known_files(self._root) if self._repo else ():
            is_needed = Path(name).name in DECISIVE_FILES and matches(name, self._small_files)
            if is_needed and not (self._root / name).exists() and self._hub_error:
                raise ConfigError(
                    f"checkpoint: {self._repo}: {self._hub_error}, and the cache lacks its {name}, which "
                    "changes the result; start once with the hub in reach"
                )

    def check_for_adapters(self, files: Mapping[WeightSet, Sequence[str]]) -> None:
        """Look at the top of the checkpoint, and beside each set of weights."""
        loaded = {Path(name) for names in files.values() for name in names}
        for folder in sorted({"", *(each.folder for each in files)}):
            others = [name for name in self._names(folder) if Path(folder, name) not in loaded]
            refuse_adapter_files(self._root / folder, others)

    def check(self, weights: WeightSet) -> list[str]:
        try:
            entry, files = self._choose_on_hub(weights) if self._repo else self._choose(weights)
            for file in (self._root / name for name in files):
                if not self._repo or file.exists():
                    _check_file(file)
        except ConfigError as error:
            raise CheckpointError(f"{error}. {weights.cure}" if weights.cure else str(error)) from None
        self._tell_choice(weights, entry)
        return files

    def guess(self, weights: WeightSet) -> list[str]:
        try:
            return self._choose(weights)[1] if self._repo else []
        except ConfigError:
            return []

    def _choose(self, weights: WeightSet, names: Sequence[str] | None = None) -> tuple[Entry, list[str]]:
        folder = self._root / weights.folder
        entry = choose_entry(folder, self._names(weights.folder) if names is None else names, weights.stem)
        shards = sorted(set(read_index(folder / entry.name).values())) if entry.is_index else []
        return entry, [os.path.normpath(Path(weights.folder, name)) for name in (entry.name, *shards)]

    def _choose_on_hub(self, weights: WeightSet) -> tuple[Entry, list[str]]:
        try:
            entry, files = self._choose(weights)
            if all((self._root / name).exists() for name in files):
                return entry, files
        except ConfigError:
            pass  # the cache may lack the index, or the list of files
        if not self._hub_error:
            return self._choose(weights)
        folder = self._root / weights.folder
        cached = names_in(folder)
        # A variant is the same model, while plain files that were passed over may be an older one.
        is_variant = all(each.variant for each in entries_among(cached, weights.stem) or [Entry("")])
        try:
            entry, files = self._choose(weights, cached if is_variant else None)
            for name in files:
                _check_file(self._root / name)
        except ConfigError as error:
            gap = str(error).removeprefix("checkpoint: ")
            raise ConfigError(
                f"checkpoint: {self._repo}: {self._hub_error}, and the cache's copy is not whole: {gap}"
            ) from None
        return entry, files

    @functools.cached_property
    def _hub_error(self) -> str | None:
        """Why the hub cannot give what the cache lacks. It gets more time than when nothing hung on it."""
        assert self._repo
        try:
            hub.fetch(self._repo, self._root.name, self._small_files, hub.ANSWER_TIMEOUT_S)
        except hub.HubError as error:
            return str(error)
        return None

    def _names(self, folder: str) -> list[str]:
        if not self._repo:
            return names_in(self._root / folder)
        paths = map(Path, hub.known_files(self._root))
        return [path.name for path in paths if path.parent == Path(folder)]

    def _tell_choice(self, weights: WeightSet, entry: Entry) -> None:
        folder, names = self._root / weights.folder, self._names(weights.folder)
        if entry.variant:
            log.warning("%s has only variants of its weights, so %s is loaded", folder, entry.name)
        for other in entries_among(names, weights.stem):
            if other != entry and other.variant == entry.variant:
                message = "%s has both %s and %s. As from_pretrained would, mstar loads the first"
                log.warning(message, folder, entry.name, other.name)


def _check_file(file: Path) -> None:
    if fault := file_fault(file):
        raise unreadable(file, fault)
    if file.suffix != ".json":
        read_tensor_names(file)
