"""`StoredTensors`: the tensors of safetensors files, as the server first saw them."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mstar.checkpoint.kept.weight_source import WeightSource
from mstar.checkpoint.weight_files import (
    CheckpointError,
    Entry,
    choose_entry,
    entries_among,
    file_fault,
    names_in,
    read_index,
    read_tensor_names,
)

PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")


class StoredTensors:
    def __init__(self, folder: Path, files: Mapping[str, Path], source: WeightSource | None = None) -> None:
        self.folder, self.files, self.source = folder, files, source

    @classmethod
    def find(cls, folder: Path, stem: str) -> Self:
        source = WeightSource.current
        # A server goes by the files that it started with, whichever have come or gone since.
        known = source.first_names_in(folder) if source else []
        entry = choose_entry(folder, known if entries_among(known, stem) else names_in(folder), stem)
        if source and source.claim(file := folder / entry.name):
            found = cls(folder, {}, source)
            listing = json.loads(
                source.read_small(file, lambda: json.dumps(found._list(entry)).encode(), "listing")
            )
            for name in set(listing.values()):
                source.claim(folder / name)
        else:
            listing = (found := cls(folder, {}))._list(entry)
        paths = {name: folder / name for name in set(listing.values())}
        found.files = {key: paths[name] for key, name in listing.items()}
        return found

    @contextlib.contextmanager
    def opened(
        self, key: str, shape: Sequence[int] | None = None, parts: Sequence[range] = ()
    ) -> Iterator[Tensor]:
        """Give the slice as it is stored, which may be a view of the file. `shape` is the whole tensor's."""
        if key not in self.files:
            raise CheckpointError(f"{self.folder} has no tensor {key}")
        try:
            # Reopened for each tensor: while a file is mapped, every page read counts towards the RSS.
            with self._unchanged(self.files[key]), safe_open(self.files[key], "pt") as file:
                stored = file.get_slice(key)
                if shape is None:
                    yield file.get_tensor(key)
                    return
                is_scaled = stored.get_dtype() == "F8_E4M3" and f"{key}_scale" in self.files
                if stored.get_dtype() not in PLAIN_FLOATS and not is_scaled:
                    raise CheckpointError(
                        f"{key} is stored as {stored.get_dtype()}: of quantised checkpoints only FP8 with a "
                        "weight_scale is served, so use the bfloat16 one"
                    )
                if stored.get_shape() != list(shape):
                    raise CheckpointError(
                        f"{key} has shape {stored.get_shape()}, but the config says {list(shape)}"
                    )
                index = tuple(slice(part.start, part.stop) for part in parts)
                sliced = sliced_shape(shape, parts)
                yield stored[index or slice(None)] if math.prod(sliced) else torch.empty(sliced, device="cpu")
        except (OSError, SafetensorError) as error:
            cause = file_fault(self.files[key]) or error
            raise CheckpointError(f"cannot read {key} from {self.files[key]}: {cause}") from error

    def in_float32(self, key: str) -> Tensor:
        with self.opened(key) as stored:
            return stored.to(torch.float32, copy=True)

    def _list(self, entry: Entry) -> dict[str, str]:
        """The file of each tensor. As in transformers, the index names the shards, and they their tensors."""
        if not entry.is_index:
            return dict.fromkeys(read_tensor_names(self.folder / entry.name), entry.name)
        index = read_index(self.folder / entry.name)
        listing: dict[str, str] = {}
        for shard in sorted(set(index.values())):
            with self._unchanged(self.folder / shard):
                try:
                    keys = read_tensor_names(self.folder / shard)
                except CheckpointError:  # it is told when one of its tensors is needed
                    keys = [key for key, name in index.items() if name == shard]
            listing |= dict.fromkeys(keys, shard)
        return listing

    def _unchanged(self, file: Path) -> contextlib.AbstractContextManager[None]:
        return self.source.reading(file) if self.source else contextlib.nullcontext()


def sliced_shape(shape: Sequence[int], parts: Sequence[range]) -> tuple[int, ...]:
    sliced = (range(size)[part.start : part.stop] for size, part in zip(shape, parts, strict=False))
    return (*map(len, sliced), *shape[len(parts) :])
