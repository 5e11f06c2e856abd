"""Weight loading: reads a rank's slices of a safetensors checkpoint, or nothing for the meta device."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mstar.checkpoint.adapters import refuse_adapter_tensors
from mstar.checkpoint.weight_files import CheckpointError
from mstar.layers import fp8
from mstar.layers.cpu import prefers_column_major
from mstar.layers.lora import Lora
from mstar.layers.stored import StoredTensors, sliced_shape


class Slice(NamedTuple):
    """A part of the stored tensor `key`, which must have `shape`."""

    key: str
    shape: tuple[int, ...]
    parts: tuple[range, ...] = ()  # a range for each leading dimension to slice
    form: Literal["values", "fp8", "scales", "input_scale"] = "values"  # the last three make an FP8 matrix

    @property
    def sliced_shape(self) -> tuple[int, ...]:
        shape = sliced_shape(self.shape, self.parts)
        return {"scales": (shape[0], 1), "input_scale": (1, 1)}.get(self.form, shape) if shape else shape


class Matrix(NamedTuple):
    weight: Tensor
    scales: Tensor | None = None  # of the rows of an FP8 `weight`
    input_scale: Tensor | None = None


class Weights:
    """The tensors of `STEM.safetensors`, or of the files that `STEM.safetensors.index.json` lists.

    Of both, it takes the one that `from_pretrained` would, and with neither a variant such as `STEM.bf16`.
    In a server they come from the host's kept weights, and from the files only the first time.
    """

    offloads = False
    """Whether `Blocks` stay in the host's memory."""
    quantises = False
    """Whether the matrices of `Blocks` become FP8. Those that are stored so stay so anyway."""
    adapters: Sequence[Lora] = ()
    _is_for_blocks = False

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
        self._on_read = on_read
        self.stored = self._find_files(folder, stem)
        refuse_adapter_tensors(folder, self.stored.files)

    def __contains__(self, key: str) -> bool:
        return key in self.stored.files

    @contextlib.contextmanager
    def for_blocks(self) -> Iterator[None]:
        """What is loaded within it belongs to `Blocks`."""
        device, self._is_for_blocks = self.device, True
        if self.offloads and torch.device(device).type != "meta":
            self.device = torch.device("cpu")
        try:
            yield
        finally:
            self.device, self._is_for_blocks = device, False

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
        for each, rows in zip(slices, _rows_of(out, slices), strict=True):
            if each.form == "values":
                self.read_into(rows, each.key, each.shape, *each.parts)
            elif not out.is_meta:
                self._read(rows, each)
        return out

    def load_matrix(self, slices: Sequence[Slice]) -> Matrix:
        """Load the weight of a linear layer, whose `slices` are joined by rows."""
        if not (
            self._is_for_blocks and (self.quantises or all(f"{each.key}_scale" in self for each in slices))
        ):
            return Matrix(self.load_slices(slices, matrix=True))

        def load(form: Literal["fp8", "scales", "input_scale"], dtype: torch.dtype) -> Tensor:
            return self.load_slices([each._replace(form=form) for each in slices], dtype=dtype)

        is_calibrated = all(_input_scale_of(each.key) in self for each in slices) and not self.adapters
        input_scale = load("input_scale", torch.float32).amax(0, keepdim=True) if is_calibrated else None
        return Matrix(load("fp8", fp8.FP8), load("scales", torch.float32), input_scale)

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
        if not ((source := self.stored.source) and source.store) or torch.device(self.device).type == "meta":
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

        files = [self.stored.files.get(each.key) for each in slices]
        if not all(names := [file and source.claim(file) for file in files]):
            return None
        key = f"{list(slices)} of {names} as {dtype}" + ", transposed" * transposed
        key += ", adapted" * bool(self.adapters)
        size = max(1, count) * dtype.itemsize
        if (pages := source.keep(key, size, read, is_copied=is_copied)) is None:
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
        """Give the slice in its form. It may be a view of the file."""
        key, shape, parts, form = wanted
        is_as_stored = not any(key in each for each in self.adapters)
        is_fp8 = f"{key}_scale" in self
        if form == "input_scale":
            yield self.stored.in_float32(_input_scale_of(key)).view(1, 1)
        elif is_as_stored and form == ("fp8" if is_fp8 else "values"):
            with self.stored.opened(key, shape, parts) as stored:
                yield stored
        elif form == "values":
            yield self._computed(key, shape, parts)
        elif is_as_stored and is_fp8:
            yield self._stored_scales(key, shape, parts)
        else:  # a scale is of a whole row, so that every mesh gets the same values
            rows = self._computed(key, shape, parts[:1])
            scales, columns = fp8.scales_of(rows), parts[1] if parts[1:] else range(shape[1])
            own = rows[:, columns.start : columns.stop]
            yield scales if form == "scales" else (own / scales).to(fp8.FP8)

    def _computed(self, key: str, shape: tuple[int, ...], parts: tuple[range, ...]) -> Tensor:
        """Widen the slice and add the adapters in float32, so that it is rounded only once."""
        with self.stored.opened(key, shape, parts) as stored:
            values = stored.to(torch.float32, copy=True)
        if f"{key}_scale" in self:
            values *= self._stored_scales(key, shape, parts).view(-1, *[1] * (len(shape) - 1))
        for each in self.adapters:
            each.add_to(values, key, shape, parts)
        return values

    def _stored_scales(self, key: str, shape: tuple[int, ...], parts: tuple[range, ...]) -> Tensor:
        scales, rows = self.stored.in_float32(f"{key}_scale"), parts[0] if parts else range(shape[0])
        if scales.numel() not in (1, shape[0]):
            raise CheckpointError(
                f"{key} is scaled by blocks, and only a scale for all or for each row is served"
            )
        return scales.view(-1, 1).expand(shape[0], 1)[rows.start : rows.stop]

    def _find_files(self, folder: Path, stem: str) -> StoredTensors:
        return StoredTensors.find(folder, stem)


def _input_scale_of(key: str) -> str:
    return f"{key.removesuffix('.weight')}.input_scale"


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

    def _find_files(self, folder: Path, stem: str) -> StoredTensors:
        return StoredTensors(folder, {})
