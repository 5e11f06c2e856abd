"""Attention in blocks, with torch held to its math kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mstar.layers import attention_kernel as kernels
from mstar.layers.attention_kernel import BYTES_PER_SCORE, attention, attention_kernel

CPU = torch.device("cpu")


def inputs(queries, keys, heads=5):
    generator = torch.Generator().manual_seed(0)
    sizes = (queries, keys, keys)
    return [torch.randn(size, heads, 8, generator=generator).transpose(0, 1)[None] for size in sizes]


@pytest.fixture
def scores(monkeypatch):
    """How many each call of SDPA has."""
    counts, real = [], F.scaled_dot_product_attention

    def counting(q, k, *args, **options):
        counts.append(q.size(1) * q.size(2) * k.size(2))
        return real(q, k, *args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    return counts


@pytest.mark.parametrize("most", [60, 300, 4000])  # a row, some rows, and some heads at a time
@pytest.mark.parametrize("kind", ["full", "causal", "masked"])
@pytest.mark.parametrize(("queries", "keys"), [(37, 37), (23, 53)])
def test_blocks_are_bounded_and_give_the_fused_result(monkeypatch, scores, queries, keys, kind, most):
    monkeypatch.setattr(kernels, "BLOCK_BYTES", most * BYTES_PER_SCORE)
    q, k, v = inputs(queries, keys)
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if kind == "masked" else None
    fused = attention(q, k, v, mask, causal=kind == "causal")
    assert scores == [5 * queries * keys]
    with sdpa_kernel(SDPBackend.MATH):
        blocked = attention(q, k, v, mask, causal=kind == "causal")
    assert max(scores[1:]) <= most
    torch.testing.assert_close(blocked, fused)


def test_the_kernel_is_named():
    assert attention_kernel(CPU, torch.float32, 128) == "flash"
    with sdpa_kernel(SDPBackend.MATH):
        assert attention_kernel(CPU, torch.float32, 128) == "math"


def test_attention_goes_on_where_torch_does_not_tell_its_kernel(monkeypatch):
    monkeypatch.delattr(torch, "_fused_sdp_choice")
    monkeypatch.setattr(kernels, "BLOCK_BYTES", 100)
    assert attention_kernel(CPU, torch.float32, 128) == "unknown"
    q, k, v = inputs(9, 9)
    assert torch.equal(attention(q, k, v), F.scaled_dot_product_attention(q, k, v))


def test_cudnn_is_allowed_only_for_large_full_attention(monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK_BYTES", 100)
    monkeypatch.setattr(kernels, "CUDNN_SCORES", 5 * 20 * 20)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *_, **__: torch.backends.cuda.cudnn_sdp_enabled()
    )
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]):  # which undoes the change
        kernels.avoid_cudnn_attention()
        assert attention(*inputs(20, 20))
        assert not attention(*inputs(19, 20)) and not attention(*inputs(20, 20), causal=True)
