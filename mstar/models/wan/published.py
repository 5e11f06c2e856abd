"""The checkpoints that the bundled files name, so that they can be planned at once and with no files.

`python -m test.support.published` measures them again in 16 bits, and writes `profiles.json`.
"""

import json
from pathlib import Path

from mstar.models.diffusion.vae.config import WAN_22_VAE, VaeConfig
from mstar.models.measuring.profile import Profile
from mstar.models.wan.architecture import (
    ClipConfig,
    PipelineConfig,
    TextConfig,
    TransformerConfig,
    WanArchitecture,
)

PROFILES = Path(__file__).with_name("profiles.json")


def _published(
    *,
    boundary: float | None = None,
    vae: VaeConfig | None = None,
    clip: ClipConfig | None = None,
    **sizes: int,
) -> WanArchitecture:
    pipeline = PipelineConfig.model_validate({"boundary_ratio": boundary, "expand_timesteps": bool(vae)})
    return WanArchitecture(
        vae or VaeConfig(), pipeline, TransformerConfig.model_validate(sizes), TextConfig(), clip
    )


ARCHITECTURES = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _published(num_attention_heads=12, num_layers=30, ffn_dim=8960),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": _published(),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _published(in_channels=36, image_dim=1280, clip=ClipConfig()),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": _published(boundary=0.875),
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": _published(boundary=0.9, in_channels=36),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": _published(
        vae=WAN_22_VAE, num_attention_heads=24, num_layers=30, ffn_dim=14336, in_channels=48
    ),
}


def profile_of(architecture: WanArchitecture) -> Profile | None:
    """Find the profile of the checkpoint with the same sizes, which also serves its fine-tunes."""
    names = (name for name, known in ARCHITECTURES.items() if _sizes_of(known) == _sizes_of(architecture))
    return next((Profile(json.loads(PROFILES.read_bytes())[f"{name}, 16 bits"]) for name in names), None)


def _sizes_of(architecture: WanArchitecture) -> list[object]:
    vae = architecture.vae.model_dump(exclude={"latents_mean", "latents_std"})
    return [vae, architecture.experts, architecture.transformer, architecture.text, architecture.clip]
