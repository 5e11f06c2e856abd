"""The fused kernels. Each has the name and the arguments of its plain path, and computes in float32.

A program takes one token, and no kernel is told the number of tokens, so one build serves all requests.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from mstar.layers.fp8 import FP8, LARGEST
from mstar.layers.rotary import Rotation

COLUMNS_AT_ONCE = 2048


@triton.jit
def _swiglu(x, out, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_inside = columns < WIDTH
    gate = tl.load(x + token * stride + columns, is_inside).to(tl.float32)
    up = tl.load(x + token * stride + WIDTH + columns, is_inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, is_inside)


def swiglu(x: Tensor) -> Tensor:
    out = _rows(x).new_empty(len(x), width := x.size(1) // 2)
    _swiglu[len(x), triton.cdiv(width, COLUMNS_AT_ONCE)](x, out, x.stride(0), width, COLUMNS_AT_ONCE)
    return out


@triton.jit
def _norm_and_rotate(
    x, weight, cos, signed_sin, stride, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, pairs = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_pair = pairs < HALF
    is_inside, at = (heads < HEADS) & is_pair, x + token * stride + heads * 2 * HALF + pairs
    first = tl.load(at, is_inside, 0.0).to(tl.float32)
    second = tl.load(at + HALF, is_inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
    first *= scale * tl.load(weight + pairs, is_pair).to(tl.float32)
    second *= scale * tl.load(weight + HALF + pairs, is_pair).to(tl.float32)
    cosine = tl.load(cos + token * 2 * HALF + pairs, is_pair).to(tl.float32)
    sine = tl.load(signed_sin + token * 2 * HALF + HALF + pairs, is_pair).to(tl.float32)
    tl.store(at, first * cosine - second * sine, is_inside)
    tl.store(at + HALF, second * cosine + first * sine, is_inside)


def norm_and_rotate(x: Tensor, weight: Tensor, eps: float, rotation: Rotation) -> Tensor:
    heads, half = _rows(x).size(1), x.size(2) // 2
    tables = rotation.cos.contiguous(), rotation.signed_sin.contiguous()
    sizes = heads, half, next_power_of_2(heads), next_power_of_2(half)
    _norm_and_rotate[(len(x),)](x, weight, *tables, x.stride(0), eps, *sizes)
    return x


@triton.jit
def _scale_and_turn(
    x, scales, weight, phases, stride, WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_inside, at = columns < WIDTH, x + token * stride + columns
    values = tl.load(at, is_inside).to(tl.float32) * tl.load(scales + token)
    values *= tl.load(weight + columns, is_inside).to(tl.float32)
    if phases is not None:
        real, imaginary = tl.split(tl.reshape(values, (BLOCK // 2, 2)))
        cosine, sine = tl.split(tl.reshape(tl.load(phases + token * DIM + columns % DIM), (BLOCK // 2, 2)))
        turned = tl.join(real * cosine - imaginary * sine, real * sine + imaginary * cosine)
        values = tl.reshape(turned, (BLOCK,))
    tl.store(at, values, is_inside)


def scale_and_turn(x: Tensor, scales: Tensor, weight: Tensor, phases: Tensor | None) -> Tensor:
    width = _rows(x).shape[1:].numel()
    pairs = None if phases is None else torch.view_as_real(phases.contiguous())
    grid = len(x), triton.cdiv(width, COLUMNS_AT_ONCE)
    _scale_and_turn[grid](
        x, scales.contiguous(), weight, pairs, x.stride(0), width, x.size(2), COLUMNS_AT_ONCE
    )
    return x


@triton.jit
def _layer_norm(x, weight, bias, out, stride, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_inside = columns < WIDTH
    values = tl.load(x + token * stride + columns, is_inside, 0.0).to(tl.float32)
    values = tl.where(is_inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values = values * tl.load(weight + columns, is_inside) + tl.load(bias + columns, is_inside)
    tl.store(out + token * WIDTH + columns, values, is_inside)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out, vectors = _rows(x).new_empty(x.shape), (weight.contiguous(), bias.contiguous())
    _layer_norm[(len(x),)](x, *vectors, out, x.stride(0), eps, x.size(1), **_whole_row(x))
    return out


@triton.jit
def _to_fp8(x, scales, out, stride, LIMIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * stride + columns, columns < WIDTH).to(tl.float32) / tl.load(scales + token)
    tl.store(out + token * WIDTH + columns, tl.clamp(values, -LIMIT, LIMIT), columns < WIDTH)


def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    out, grid = _rows(x).new_empty(x.shape, dtype=FP8), (len(x), triton.cdiv(x.size(1), COLUMNS_AT_ONCE))
    _to_fp8[grid](x, scales.contiguous(), out, x.stride(0), LARGEST, x.size(1), COLUMNS_AT_ONCE)
    return out


def _rows(x: Tensor) -> Tensor:
    if not x[0].is_contiguous():
        raise ValueError("a token's features must lie in a row")
    return x


def _whole_row(x: Tensor) -> dict[str, Any]:
    block = next_power_of_2(x.size(1))
    return {"BLOCK": block, "num_warps": min(16, max(1, block // 512))}
