"""Running diffusers' parallel plans on our groups. This file alone uses diffusers' private names.

diffusers' own set-up makes process groups outside `init_dist`, which can hang, and its collectives would not
be counted, so that a stuck rank could not be named.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.hooks import context_parallel, tensor_parallel
from diffusers.models import attention_dispatch
from diffusers.models._modeling_parallel import ContextParallelConfig, ParallelConfig
from torch import Tensor

from mstar.config import ConfigError
from mstar.distributed import CommGroup
from mstar.mesh import split_sizes


def shard_weights(denoiser: Any, tp: CommGroup) -> None:
    """Keep this rank's slices, by the denoiser's `_tp_plan`."""
    size, plan = tp.world_size, denoiser._tp_plan
    try:
        specs = tensor_parallel.resolve_tp_shard_specs(denoiser, plan, size)
    except ValueError as error:
        raise ConfigError(
            f"tp_size: diffusers' plan for {type(denoiser).__name__} does not fit: {error}"
        ) from None
    for name, spec in specs.items():
        if spec.dim is not None:
            weight = denoiser.get_parameter(name)
            blocks = weight.data.split(spec.block_sizes, spec.dim)
            weight.data = torch.cat([each.chunk(size, spec.dim)[tp.rank] for each in blocks], spec.dim)
    for block, styles in tensor_parallel._resolve_tp_plan(denoiser, plan):
        for path, style in styles.items():
            if style != "colwise" and not isinstance(style, tensor_parallel.PackedColwiseParallel):
                layer = block.get_submodule(path)
                layer.forward = functools.partial(_row_linear, layer, tp, style == "rowwise_split_input")


def _row_linear(layer: torch.nn.Linear, tp: CommGroup, is_input_whole: bool, x: Tensor) -> Tensor:
    own = x.chunk(tp.world_size, -1)[tp.rank] if is_input_whole else x
    return tp.all_reduce(F.linear(own, layer.weight, layer.bias if tp.rank == 0 else None))


def shard_tokens(denoiser: Any, sp: CommGroup) -> None:
    """Split the tokens where the denoiser's `_cp_plan` says, with Ulysses in attention."""
    config = ContextParallelConfig(ulysses_degree=sp.world_size, ulysses_anything=True)
    config._flattened_mesh = sp  # type: ignore[assignment]
    context_parallel.PartitionAnythingSharder = _Sharder  # type: ignore[misc, assignment]
    attention_dispatch._templated_context_parallel_attention = _ulysses  # type: ignore[assignment]
    denoiser._apply_context_parallel(ParallelConfig(context_parallel_config=config))


class _Sharder:
    @staticmethod
    def shard_anything(x: Tensor, dim: int, sp: CommGroup) -> Tensor:
        if x.size(dim) < sp.world_size:
            raise ValueError(f"its {x.size(dim)} tokens are fewer than the {sp.world_size} ranks of sp_size")
        return x.tensor_split(sp.world_size, dim)[sp.rank]

    @staticmethod
    def unshard_anything(x: Tensor, dim: int, sp: CommGroup) -> Tensor:
        return sp.all_gather(x, dim)


def _ulysses(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    _: float,
    is_causal: bool,
    scale: float | None,
    *args: object,
    **kwargs: Any,
) -> Tensor:
    """Attend for [batch, tokens, heads, head_dim]. Neither tokens nor heads need divide evenly."""
    sp: CommGroup = kwargs["_parallel_config"].context_parallel_config._flattened_mesh
    is_by_key = mask is None or mask.shape[1:-1].numel() == 1
    if is_causal or not is_by_key or q.size(2) != k.size(2):
        raise NotImplementedError("its attention is causal or grouped, or has a mask for each head or query")
    queries, keys = sp.all_gather(torch.tensor([[q.size(1)], [k.size(1)]]), 1, [1] * sp.world_size).tolist()
    heads = split_sizes(q.size(2), sp.world_size)
    if mask is not None and mask.size(-1) != sum(keys):
        mask = sp.all_gather(mask.view(torch.uint8) if mask.dtype == torch.bool else mask, -1, keys).view(
            mask.dtype
        )
    q, k, v = (sp.all_to_all(x, 2, 1, heads, sizes) for x, sizes in ((q, queries), (k, keys), (v, keys)))
    if mask is not None:
        mask = mask.reshape(len(mask), 1, 1, -1)
    attended = attention_dispatch.dispatch_attention_fn(q, k, v, mask, scale=scale)
    return sp.all_to_all(attended, 1, 2, queries, heads)
