"""Which kernel torch picks for attention, and attention in blocks where that is the math kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import torch_private

BLOCK_BYTES = 256_000_000  # well within the memory plan's margin, which otherwise assumes a fused kernel
# The math kernel works in float32, and holds the scores, their softmax, a copy of that and a boolean mask.
BYTES_PER_SCORE = 13
KERNELS = {"FLASH_ATTENTION": "flash", "EFFICIENT_ATTENTION": "efficient", "CUDNN_ATTENTION": "cudnn"}


def avoid_cudnn_attention() -> None:
    """torch prefers it on Hopper, but it plans anew for each shape, for about a second."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@torch_private.constant_when_compiled
def attention_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, masked: bool = False) -> str:
    """One of flash, efficient, cudnn and math, or else torch's name for it."""
    x = torch.empty(1, 1, 128, head_dim, device=device, dtype=dtype)
    mask = torch.empty(128, 128, device=device, dtype=torch.bool) if masked else None
    name = torch_private.attention_backend(x, x, x, mask)
    return KERNELS.get(name, name.lower())


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    """SDPA in bounded memory. q, k and v are [1, heads, tokens, head_dim], and `mask` is [queries, keys]."""
    most_scores = BLOCK_BYTES // BYTES_PER_SCORE
    _, heads, queries, head_dim = q.shape
    if (
        heads * queries * k.size(2) <= most_scores
        or q.is_meta
        or attention_kernel(q.device, q.dtype, head_dim, mask is not None) != "math"
    ):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    return _in_blocks(q, k, v, mask, causal, most_scores)


def _in_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, most_scores: int
) -> Tensor:
    """As few heads at a time as fill a block, since the kernel also copies their keys and values."""
    (_, heads, queries, head_dim), keys = q.shape, k.size(2)
    rows = max(1, min(queries, most_scores // keys))
    heads_at_once = max(1, most_scores // ((rows + head_dim) * keys))
    attended = torch.empty_like(q)
    for first in range(0, queries, rows):
        last = min(first + rows, queries)
        seen, block_mask = keys, None if mask is None else mask[first:last]
        if causal:  # is_causal would align its mask with the block's first query
            seen = min(last, keys)
            block_mask = torch.ones(last - first, seen, dtype=torch.bool, device=q.device).tril_(first)
        for head in range(0, heads, heads_at_once):
            own = slice(head, head + heads_at_once)
            attended[:, own, first:last] = F.scaled_dot_product_attention(
                q[:, own, first:last], k[:, own, :seen], v[:, own, :seen], block_mask
            )
    return attended
