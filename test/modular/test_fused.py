"""The fused kernels and their trial. Triton interprets them on the CPU, and builds them for an H100."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mstar.layers import attention_kernel, fused, video_attention
from mstar.layers.attention_kernel import Video
from mstar.layers.mlp import swiglu
from test.support import kernels
from test.support.server import environment

TRITON = Path(sys.prefix) / "triton"  # `make install` keeps it apart, or torch and diffusers would import it


@pytest.mark.parametrize("action", ["interpret", "build"])
def test_the_triton_kernels(tmp_path, action):
    if not TRITON.exists() and not os.environ.get("CI"):
        pytest.skip(f"Triton is not in {TRITON}")
    settings = {"TRITON_INTERPRET": str(int(action == "interpret")), "TRITON_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", kernels.__name__, action, TRITON],
        env=environment(settings),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {name for name, paths in fused.PATHS.items() if not paths.faster}


def broken(x):
    raise ImportError("No module named 'triton'")


@pytest.mark.parametrize(
    ("faster", "complaint"),
    [
        (lambda x: F.silu(x[:, :4]) * x[:, 4:], None),
        (lambda x: x.zero_()[:, :4], "differs from the plain path"),
        (lambda x: x[:, :4] * torch.nan, "differs from the plain path"),
        (lambda x: x, "it gives torch.float32 [3, 8]"),
        (broken, "No module named 'triton'"),
    ],
)
def test_a_kernel_stays_on_only_if_it_agrees_with_the_plain_path(monkeypatch, caplog, faster, complaint):
    monkeypatch.setattr(fused, "ACTIVE", {})
    monkeypatch.setitem(fused.PATHS, "swiglu", fused.PATHS["swiglu"]._replace(faster=faster))
    expected = swiglu(x := torch.linspace(-2, 2, 24).view(3, 8))
    with caplog.at_level(logging.WARNING, "mstar"), fused.on_trial():
        assert torch.equal(swiglu(x), expected) and torch.equal(swiglu(x), expected)
    assert ({} if complaint else {"swiglu": faster}) == fused.ACTIVE
    assert [complaint in each for each in caplog.messages] == [True] * bool(complaint)


def test_attention_in_two_parts_is_attention_over_both(monkeypatch):
    torch.manual_seed(0)
    q, k, v, *prompt = (torch.randn(1, heads, n, 16) for heads, n in [(4, 30), *[(2, 30)] * 2, *[(2, 7)] * 2])
    joined = attention_kernel.attention_after(prompt, q, k, v)
    monkeypatch.setattr(Video, "splits_off_prompt", True)
    monkeypatch.setattr(attention_kernel, "CUDNN_SCORES", 4 * 30 * 30)
    monkeypatch.delattr(attention_kernel, "attention")
    torch.testing.assert_close(attention_kernel.attention_after(prompt, q, k, v), joined)


@pytest.mark.parametrize(
    ("major", "installed", "is_sound", "chosen"),
    [
        (9, ["flash_attn_interface", "flash_attn.cute"], True, "FlashAttention-3"),
        (10, ["flash_attn_interface", "flash_attn.cute"], True, "FlashAttention-4"),
        (9, ["flash_attn_interface"], False, "flash"),
        (8, ["flash_attn_interface"], True, "flash"),
        (9, [], True, "flash"),
    ],
)
def test_a_doubles_flash_attention_is_taken_where_it_fits_and_agrees(
    monkeypatch, major, installed, is_sound, chosen
):
    real, cpu, active = F.scaled_dot_product_attention, torch.device("cpu"), []
    monkeypatch.setattr(Video, "may_take_cudnn", True)
    monkeypatch.setattr(video_attention, "_major_of", lambda _: major)
    monkeypatch.setattr(video_attention, "_has", installed.__contains__)
    monkeypatch.setattr(torch.nn.attention, "activate_flash_attention_impl", active.append)
    monkeypatch.setattr(torch.nn.attention, "restore_flash_attention_impl", active.clear)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: real(*a, **k) * (is_sound or not active)
    )
    assert video_attention.choose_video_kernel(cpu, torch.bfloat16, 16) == chosen
    assert bool(active) == (chosen != "flash") != Video.may_take_cudnn
    assert ("install FlashAttention-3" in str(video_attention.advice_for(chosen, cpu))) == (
        chosen == "flash" and major == 9
    )
