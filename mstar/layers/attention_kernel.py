"""Which kernel torch picks for attention, and attention in blocks where that is the math kernel."""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.distributed import torch_private

BLOCK_BYTES = 256_000_000  # well within the memory plan's margin, which otherwise assumes a fused kernel
# The math kernel works in float32, and holds the scores, their softmax, a copy of that and a boolean mask.
BYTES_PER_SCORE = 13
# From this many scores a call, as in a video, cuDNN's faster kernel should repay its plan within a request.
CUDNN_SCORES = 2_000_000_000
KeysAndValues = tuple[Tensor, Tensor]
KERNELS = {"FLASH_ATTENTION": "flash", "EFFICIENT_ATTENTION": "efficient", "CUDNN_ATTENTION": "cudnn"}


def avoid_cudnn_attention() -> None:
    """torch prefers it on Hopper, but it plans anew for each shape, for about a second."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextlib.contextmanager
def cudnn_allowed() -> Iterator[None]:
    was_allowed = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_allowed)


def attention_kernel(
    device: torch.device, dtype: torch.dtype, head_dim: int, masked: bool = False, grouped: bool = False
) -> str:
    """One of flash, efficient, cudnn, math and unknown, or else torch's name for it."""
    try:
        x = torch.empty(1, 2, 128, head_dim, device=device, dtype=dtype)
        mask = torch.empty(128, 128, device=device, dtype=torch.bool) if masked else None
        kv = x[:, :1] if grouped else x
        name = torch_private.attention_backend(x, kv, kv, mask)
    except Exception:  # the name is private, and attention itself may still work
        return "unknown"
    return KERNELS.get(name, name.lower())


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    """SDPA in bounded memory. q, k and v are [1, heads, tokens, head_dim], and `mask` is [queries, keys].

    k and v may have fewer heads, each of which serves equally many queries.
    """
    is_grouped = k.size(1) != q.size(1)
    if torch.compiler.is_dynamo_compiling():
        if q.requires_grad or k.requires_grad or v.requires_grad:  # the op has no backward
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=is_grouped)
        attended: Tensor = _attention_op(q, k, v, mask, causal)
        return attended
    _, heads, queries, head_dim = q.shape
    scores, most_scores = heads * queries * k.size(2), BLOCK_BYTES // BYTES_PER_SCORE
    is_large = scores > most_scores and not q.is_meta
    if is_large and attention_kernel(q.device, q.dtype, head_dim, mask is not None) == "math":
        return _in_blocks(q, *_repeated(k, v, heads), mask, causal, most_scores)
    if is_grouped and not _takes_groups(q.device, q.dtype, head_dim, mask is not None):
        (k, v), is_grouped = _repeated(k, v, heads), False
    # Denoising meets its shape in every step, and a prompt only once.
    if scores >= CUDNN_SCORES and mask is None and not causal and Video.may_take_cudnn:
        with cudnn_allowed():
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=is_grouped)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=is_grouped)


class Video:
    """How attention over a video's tokens runs in this process, as `video_attention` has found."""

    may_take_cudnn = True
    splits_off_prompt = False


def attention_after(prompt: KeysAndValues, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend to a prompt's keys and values, and to `k` and `v`."""
    is_eager = not torch.compiler.is_dynamo_compiling()
    if is_eager and Video.splits_off_prompt and q.shape[:3].numel() * k.size(2) >= CUDNN_SCORES:
        return attention_in_two(prompt, q, k, v)
    return attention(q, *(_join_tokens(*pair) for pair in zip(prompt, (k, v), strict=True)))


def attention_in_two(prompt: KeysAndValues, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """cuDNN gets the video's keys alone, whose number no prompt changes, so that it plans once for a size."""
    attended, log_sum = torch_private.attention_with_log_sum(q, k, v, on_cudnn=True)
    to_prompt, prompts_log_sum = torch_private.attention_with_log_sum(q, *prompt, on_cudnn=False)
    return attended.lerp_(to_prompt, torch.sigmoid(prompts_log_sum - log_sum).to(q.dtype))


def _join_tokens(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first.transpose(1, 2), second.transpose(1, 2)], 1).transpose(1, 2)


@functools.cache
def _takes_groups(device: torch.device, dtype: torch.dtype, head_dim: int, masked: bool) -> bool:
    """With any other kernel, torch would fall back to its math kernel."""
    return device.type == "meta" or attention_kernel(device, dtype, head_dim, masked, grouped=True) == "flash"


def _repeated(k: Tensor, v: Tensor, heads: int) -> KeysAndValues:
    times = heads // k.size(1)
    return (k, v) if times == 1 else (k.repeat_interleave(times, 1), v.repeat_interleave(times, 1))


@torch.library.custom_op("mstar::attention", mutates_args=())
def _attention_op(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Opaque to the compiler, so that one graph serves all lengths and each still gets its best kernel."""
    # Tokens outermost, as the fused kernels write it, so that this seldom copies.
    return attention(q, k, v, mask, causal=causal).transpose(1, 2).contiguous().transpose(1, 2)


@_attention_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    return q.new_empty(q.size(0), q.size(2), q.size(1), v.size(3)).transpose(1, 2)


def _in_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, most_scores: int
) -> Tensor:
    """Attend with as few heads at a time as fill a block, since the kernel copies their keys and values."""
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
