"""Weight loading: reads a rank's slices of a safetensors checkpoint, or nothing for the meta device."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mstar.config import ConfigError
from mstar.layers.cpu import prefers_column_major

PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")


class CheckpointError(ConfigError):
    """The weights are missing, broken or not what the config describes."""


class Weights:
    """The tensors of `STEM.safetensors`, or of the files that `STEM.safetensors.index.json` lists."""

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
        return self.read_into(self.empty(*shape, dtype=dtype), key, shape)

    def read_into(self, out: Tensor, key: str, shape: Sequence[int], *parts: range) -> Tensor:
        """Copy a slice of the tensor `key` into `out`, and return `out`.

        `shape` is what the stored tensor must have. `parts` has a range for each leading dimension to slice.
        """
        if key not in self._files:
            raise CheckpointError(f"{self._folder} has no tensor {key}")
        try:
            # Reopened for each tensor: while a file is mapped, every page read counts towards the RSS.
            with safe_open(self._files[key], "pt") as file:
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
                if out.numel():
                    out.copy_(stored[tuple(slice(part.start, part.stop) for part in parts) or slice(None)])
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {key} from {self._files[key]}: {error}") from error
        self._on_read()
        return out

    def _find_files(self, stem: str) -> dict[str, Path]:
        single, index = self._folder / f"{stem}.safetensors", self._folder / f"{stem}.safetensors.index.json"
        try:
            if index.is_file():
                return {
                    key: self._folder / name
                    for key, name in json.loads(index.read_bytes())["weight_map"].items()
                }
            with safe_open(single, "pt") as file:
                return dict.fromkeys(file.keys(), single)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise CheckpointError(
                f"cannot read {single.name} or {index.name} in {self._folder}: {error}"
            ) from error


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
