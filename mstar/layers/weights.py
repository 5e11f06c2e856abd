"""Weight loading: reads a rank's slices of a safetensors checkpoint, or nothing for the meta device."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mstar.checkpoint.adapters import refuse_adapter_tensors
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
from mstar.layers.cpu import prefers_column_major

PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")


class Slice(NamedTuple):
    """A part of the stored tensor `key`, which must have `shape`."""

    key: str
    shape: tuple[int, ...]
    parts: tuple[range, ...] = ()  # a range for each leading dimension to slice

    @property
    def sliced_shape(self) -> tuple[int, ...]:
        sliced = (
            range(size)[part.start : part.stop] for size, part in zip(self.shape, self.parts, strict=False)
        )
        return (*map(len, sliced), *self.shape[len(self.parts) :])


class Weights:
    """The tensors of `STEM.safetensors`, or of the files that `STEM.safetensors.index.json` lists.

    Of both, it takes the one that `from_pretrained` would, and with neither a variant such as `STEM.bf16`.
    In a server they come from the host's kept weights, and from the files only the first time.
    """

    _source: WeightSource | None = None

    def __init__(
        self,
        folder: Path,
        stem: str,
        device: torch.device,
        dtype: torch.dtype,
        on_read: Callable[[], None] = lambda: None,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._folder = folder
        self._on_read = on_read
        self._files = self._find_files(stem)
        refuse_adapter_tensors(folder, self._files)

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def empty_matrix(self, outputs: int, inputs: int) -> Tensor:
        """An uninitialised [outputs, inputs] weight, in the memory layout that is fastest on the device."""
        if prefers_column_major(self.device, self.dtype):
            return self.empty(inputs, outputs).t()
        return self.empty(outputs, inputs)

    def whole(self, key: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.load_slices([Slice(key, shape)], dtype=dtype)

    def load_slices(
        self, slices: Sequence[Slice], *, dtype: torch.dtype | None = None, matrix: bool = False
    ) -> Tensor:
        """One tensor of `slices`, joined along their first dimension.

        A `matrix` has the layout of `empty_matrix`. The caller may edit the result in place.
        """
        shape, dtype = _joined_shape(slices), dtype or self.dtype
        transposed = matrix and prefers_column_major(self.device, dtype)
        is_copied = torch.device(self.device).type != "cpu"
        if (
            not self._is_customised()
            and (kept := self._kept(slices, dtype, transposed, is_copied)) is not None
        ):
            return kept.to(self.device)  # to an accelerator in one contiguous copy; the mapping is dropped
        out = self.empty_matrix(*shape) if matrix and dtype == self.dtype else self.empty(*shape, dtype=dtype)
        if len(slices) == 1:
            return self.read_into(out, slices[0].key, slices[0].shape, *slices[0].parts)
        for each, rows in zip(slices, _rows_of(out, slices), strict=True):
            self.read_into(rows, each.key, each.shape, *each.parts)
        return out

    def read_into(self, out: Tensor, key: str, shape: Sequence[int], *parts: range) -> Tensor:
        """Copy a slice of the tensor `key` into `out`, and return `out`.

        `shape` is what the stored tensor must have. `parts` has a range for each leading dimension to slice.
        """
        wanted = Slice(key, tuple(shape), parts)
        if (kept := self._kept([wanted], out.dtype, transposed=False, is_copied=True)) is not None:
            return out.copy_(kept) if out.numel() else out
        self._read(out, wanted)
        self._on_read()
        return out

    def _is_customised(self) -> bool:
        """Whether a subclass allocates or reads in its own way, so that every load must go through it."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(Weights, name)
            for name in ("empty", "empty_matrix", "read_into")
        )

    def _kept(
        self, slices: Sequence[Slice], dtype: torch.dtype, transposed: bool, is_copied: bool
    ) -> Tensor | None:
        """A CPU tensor on a copy-on-write mapping of the store, or None where it is not kept."""
        if not (self._source and self._source.store) or torch.device(self.device).type == "meta":
            return None
        shape = _joined_shape(slices)
        count = math.prod(shape)

        def read() -> Iterator[memoryview]:
            if transposed:
                matrix = torch.empty(shape[::-1], dtype=dtype, device="cpu")
                for each, rows in zip(slices, _rows_of(matrix.t(), slices), strict=True):
                    self._read(rows, each)
                yield _bytes_of(matrix)
            else:
                for each in slices:
                    with self._opened(each) as stored:  # whole rows in the right dtype need no copy here
                        yield _bytes_of(stored.to(dtype))
            if not count:  # never empty, so that a rank with no share of a tensor needs the file only once
                yield memoryview(bytes(dtype.itemsize))

        files = [self._files.get(each.key) for each in slices]
        if not all(names := [file and self._source.claim(file) for file in files]):
            return None
        key = f"{list(slices)} of {names} as {dtype}{', transposed' * transposed}"
        size = max(1, count) * dtype.itemsize
        if (pages := self._source.keep(key, size, read, is_copied=is_copied)) is None:
            return None
        for _ in slices:
            self._on_read()
        flat = torch.frombuffer(pages, dtype=dtype)[:count]
        return flat.view(shape[::-1]).t() if transposed else flat.view(shape)

    def _read(self, out: Tensor, wanted: Slice) -> None:
        with self._opened(wanted) as stored:
            if out.numel():
                out.copy_(stored)

    @contextlib.contextmanager
    def _opened(self, wanted: Slice) -> Iterator[Tensor]:
        """The slice as it is stored. It may be a view of the file."""
        key, shape, parts = wanted
        if key not in self._files:
            raise CheckpointError(f"{self._folder} has no tensor {key}")
        try:
            # Reopened for each tensor: while a file is mapped, every page read counts towards the RSS.
            with self._unchanged(self._files[key]), safe_open(self._files[key], "pt") as file:
                stored = file.get_slice(key)
                if stored.get_dtype() not in PLAIN_FLOATS:
                    raise CheckpointError(
                        f"{key} is stored as {stored.get_dtype()}: FP8 and other quantised checkpoints "
                        "are not served, so use the bfloat16 one"
                    )
                if stored.get_shape() != list(shape):
                    raise CheckpointError(
                        f"{key} has shape {stored.get_shape()}, but the config says {list(shape)}"
                    )
                index = tuple(slice(part.start, part.stop) for part in parts) or slice(None)
                is_empty = not math.prod(wanted.sliced_shape)
                yield torch.empty(wanted.sliced_shape, device="cpu") if is_empty else stored[index]
        except (OSError, SafetensorError) as error:
            cause = file_fault(self._files[key]) or error
            raise CheckpointError(f"cannot read {key} from {self._files[key]}: {cause}") from error

    def _find_files(self, stem: str) -> dict[str, Path]:
        source = WeightSource.current
        # A server goes by the files that it started with, whichever have come or gone since.
        known = source.first_names_in(self._folder) if source else []
        names = known if entries_among(known, stem) else names_in(self._folder)
        entry = choose_entry(self._folder, names, stem)
        if source and source.claim(file := self._folder / entry.name):
            self._source = source
            kept = source.read_small(file, lambda: json.dumps(self._list(entry)).encode(), "listing")
            listing = json.loads(kept)
            for name in set(listing.values()):
                source.claim(self._folder / name)
        else:
            listing = self._list(entry)
        paths = {name: self._folder / name for name in set(listing.values())}
        return {key: paths[name] for key, name in listing.items()}

    def _list(self, entry: Entry) -> dict[str, str]:
        """The file of each tensor. As in transformers, the index names the shards, and they their tensors."""
        if not entry.is_index:
            return dict.fromkeys(read_tensor_names(self._folder / entry.name), entry.name)
        index = read_index(self._folder / entry.name)
        listing: dict[str, str] = {}
        for shard in sorted(set(index.values())):
            with self._unchanged(self._folder / shard):
                try:
                    keys = read_tensor_names(self._folder / shard)
                except CheckpointError:  # it is told when one of its tensors is needed
                    keys = [key for key, name in index.items() if name == shard]
            listing |= dict.fromkeys(keys, shard)
        return listing

    def _unchanged(self, file: Path) -> contextlib.AbstractContextManager[None]:
        return self._source.reading(file) if self._source else contextlib.nullcontext()


def _joined_shape(slices: Sequence[Slice]) -> tuple[int, ...]:
    shape = slices[0].sliced_shape
    return shape if len(slices) == 1 else (sum(each.sliced_shape[0] for each in slices), *shape[1:])


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.contiguous().view(-1)
    # One element counts as contiguous whatever its stride, which a view as bytes refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def _rows_of(joined: Tensor, slices: Sequence[Slice]) -> Sequence[Tensor]:
    return [joined] if len(slices) == 1 else joined.split([each.sliced_shape[0] for each in slices])


class MetaWeights(Weights):
    """Builds a model on the meta device: it has every shape and dtype, and needs no files and no memory.

    It contains no key, so a model leaves out the tensors that are optional in a checkpoint.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(Path(), "", torch.device("meta"), dtype)

    def read_into(self, out: Tensor, key: str, shape: Sequence[int], *parts: range) -> Tensor:
        return out

    def _find_files(self, stem: str) -> dict[str, Path]:
        return {}
