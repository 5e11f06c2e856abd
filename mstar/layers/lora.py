"""`Lora`: what one adapter adds to the weights of one part of a checkpoint."""

import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from mstar.checkpoint.kept.weight_source import WeightSource
from mstar.checkpoint.lora_format import Settings, place_tensors
from mstar.checkpoint.weight_files import CheckpointError
from mstar.config.schema import Adapter
from mstar.layers.stored import StoredTensors


class Lora:
    def __init__(
        self,
        adapter: Adapter,
        part: str,
        keys: Collection[str],
        parts: Sequence[str],
        denoisers: Sequence[str],
    ) -> None:
        """`keys` are the weights of `part`. `parts` are all that take adapters, `denoisers` included."""
        self._file, self._scale = (file := Path(adapter.path)), adapter.scale
        self._stored = StoredTensors.find(file.parent, file.name)
        self._updates = place_tensors(adapter, self._stored.files, part, keys, parts, denoisers)
        source = WeightSource.current
        described = (
            source.read_small(file, self._read_settings, "settings") if source else self._read_settings()
        )
        self._settings = Settings.of(json.loads(described), part, file)

    def __contains__(self, key: str) -> bool:
        return key in self._updates

    def add_to(self, values: Tensor, key: str, shape: Sequence[int], parts: Sequence[range] = ()) -> None:
        """`values` is the slice `parts` of the weight `key`, in float32."""
        if key not in self._updates:
            return
        (names, rows_of), index = self._updates[key], [slice(part.start, part.stop) for part in parts]
        tensors = {role: self._stored.in_float32(name) for role, name in names.items()}

        def own_rows(role: str, width: int) -> Tensor:
            self._check(tensors[role].numel() % width == 0, names[role], key, shape)
            rows = rows_of(len(matrix := tensors[role].reshape(-1, width)), shape[0])
            self._check(
                len(rows) == shape[0] and rows[0] >= 0 and rows[-1] < len(matrix), names[role], key, shape
            )
            return matrix[list(rows)]

        if "diff" in tensors:
            diff = own_rows("diff", math.prod(shape[1:]))
            values.add_(diff.view(*shape)[tuple(index)], alpha=self._scale)
        if "down" in tensors:
            down = tensors["down"].flatten(1)
            fits = tensors["up"].size(1) == len(down) and down.size(1) == math.prod(shape[1:])
            self._check(fits, names["down"], key, shape)
            up = own_rows("up", len(down))
            alpha = float(tensors["alpha"]) if "alpha" in tensors else None
            factor = self._scale * self._settings.factor(key.removesuffix(".weight"), len(down), alpha)
            columns = down.view(-1, *shape[1:])[(slice(None), *index[1:])].flatten(1)
            values.add_((up[index[0] if index else slice(None)] @ columns).view(values.shape), alpha=factor)

    def _check(self, fits: bool, name: str, key: str, shape: Sequence[int]) -> None:
        if not fits:
            raise CheckpointError(
                f"adapters: {name} of {self._file} does not fit {key}, which is {list(shape)}; "
                "the adapter was made for a model of another size"
            )

    def _read_settings(self) -> bytes:
        """diffusers keeps PEFT's config in the file's header, and PEFT beside the file."""
        config = self._file.with_name("adapter_config.json")
        if self._file.stem == "adapter_model" and config.exists():
            return config.read_bytes()
        with safe_open(self._file, "pt") as file:
            return str((file.metadata() or {}).get("lora_adapter_metadata", "{}")).encode()
