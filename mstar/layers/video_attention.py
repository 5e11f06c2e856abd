"""Choosing the kernel for attention over a video's tokens, which is most of a video's time."""

import importlib
import logging

import torch
import torch.nn.attention
import torch.nn.functional as F

from mstar.layers.attention_kernel import Video, attention_in_two, attention_kernel, cudnn_allowed
from mstar.layers.fused import check_agreement

log = logging.getLogger("mstar.kernels")

# By torch's name: what to call it, its module, and the major compute capabilities that it runs on.
FLASH = {
    "FA3": ("FlashAttention-3", "flash_attn_interface", (9,)),
    "FA4": ("FlashAttention-4", "flash_attn.cute", (9, 10)),
}


def video_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    """Name the kernel that a full-size video is to get."""
    if flash := _installed_flash(device, dtype):
        return FLASH[flash][0]
    with cudnn_allowed():
        return attention_kernel(device, dtype, head_dim)


def advice_for(kernel: str, device: torch.device) -> str | None:
    """Say what to install where the device could attend much faster."""
    names = [name for name, _, majors in FLASH.values() if _major_of(device) in majors]
    if kernel != "flash" or not names:
        return None
    return (
        "a video gets FlashAttention-2, which takes nearly twice as long as it need on this GPU; install "
        f"{names[0]} with torch 2.11 or later, or a torch that comes with cuDNN 9.16 or later"
    )


def choose_video_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    """Turn on the best kernel that agrees with plain attention on this device, and name it."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 384, 4, head_dim, generator=generator).to(device, dtype).transpose(2, 3)
    k, v = k[:, :2], v[:, :2]
    expected, of_a_prompt = (
        F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal, enable_gqa=True).to(
            dtype
        )
        for causal in (False, True)
    )
    if flash := _installed_flash(device, dtype):
        try:
            torch.nn.attention.activate_flash_attention_impl(flash)
            for causal, right in (True, of_a_prompt), (False, expected):
                check_agreement(
                    F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True), right
                )
        except Exception as error:
            torch.nn.attention.restore_flash_attention_impl()
            log.warning("%s steps aside: %s", FLASH[flash][0], error)
        else:
            Video.may_take_cudnn = False
            return FLASH[flash][0]
    with cudnn_allowed():
        kernel = attention_kernel(device, dtype, head_dim)
    if kernel == "cudnn":
        try:
            with cudnn_allowed():
                check_agreement(F.scaled_dot_product_attention(q, k, v, enable_gqa=True), expected)
        except Exception as error:
            log.warning("cuDNN's attention steps aside: %s", error)
            Video.may_take_cudnn = False
            return attention_kernel(device, dtype, head_dim)
        try:
            prompt = k[:, :, :128], v[:, :, :128]
            check_agreement(attention_in_two(prompt, q, k[:, :, 128:], v[:, :, 128:]), expected)
            Video.splits_off_prompt = True
        except Exception as error:
            log.warning(
                "cuDNN will plan again for each prompt, since attention in two parts failed: %s", error
            )
    return kernel


def _installed_flash(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float32 or not hasattr(torch.nn.attention, "restore_flash_attention_impl"):
        return None
    fitting = (
        name for name, (_, module, majors) in FLASH.items() if _major_of(device) in majors and _has(module)
    )
    return next(fitting, None)


def _major_of(device: torch.device) -> int | None:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device)[0] if is_nvidia else None


def _has(module: str) -> bool:
    try:
        return bool(importlib.import_module(module))
    except Exception:  # flash-attn 2.8 has FlashAttention-4's folder, but not what that imports
        return False
