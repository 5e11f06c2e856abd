"""The checkpoints that the bundled files name, so that they can be planned at once and with no files.

`python -m test.support.published` measures them again, and writes `profiles.json`.
"""

import dataclasses
import json
from pathlib import Path

from mstar.models.cosmos3.architecture import (
    Cosmos3Architecture,
    PipelineConfig,
    SoundConfig,
    TransformerConfig,
)
from mstar.models.diffusion.vae.config import WAN_22_VAE
from mstar.models.measuring.profile import Profile

PROFILES = Path(__file__).with_name("profiles.json")
TINY = "cosmos3_tiny"

NANO = TransformerConfig(sound_gen=True, sound_dim=64, action_gen=True, action_dim=64)
SUPER = NANO.model_copy(
    update={
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
    }
)

ARCHITECTURES = {
    "nvidia/Cosmos3-Nano": Cosmos3Architecture(WAN_22_VAE, PipelineConfig(), NANO, SoundConfig()),
    "nvidia/Cosmos3-Super": Cosmos3Architecture(WAN_22_VAE, PipelineConfig(), SUPER, SoundConfig()),
    TINY: Cosmos3Architecture(
        WAN_22_VAE.model_copy(update={"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1}),
        PipelineConfig(enable_safety_checker=False),
        TransformerConfig(
            num_hidden_layers=2,
            hidden_size=128,
            intermediate_size=384,
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=16,
            vocab_size=384,
            sound_gen=True,
            sound_dim=8,
            action_gen=True,
            action_dim=64,
        ),
        SoundConfig(vocoder_input_dim=8, dec_dim=4),
    ),
}


def architecture_of(name: str) -> Cosmos3Architecture | None:
    if name == "nvidia/Cosmos3-Nano-Policy-DROID":
        return dataclasses.replace(ARCHITECTURES["nvidia/Cosmos3-Nano"], sound=None)
    return ARCHITECTURES.get(name)


def profile_of(architecture: Cosmos3Architecture, bytes_per_weight: int) -> Profile | None:
    """Find the profile of the checkpoint with the same sizes, which also serves its fine-tunes."""
    for name, known in ARCHITECTURES.items():
        if _sizes_of(known) == _sizes_of(architecture) and architecture.sound in (None, known.sound):
            return Profile(json.loads(PROFILES.read_bytes())[f"{name}, {8 * bytes_per_weight} bits"])
    return None


def _sizes_of(architecture: Cosmos3Architecture) -> list[object]:
    sizeless = {"rope_scaling", "rope_theta", "rope_axes_dim", "latents_mean", "latents_std"}
    parts = architecture.transformer, architecture.vae
    return [architecture.pipeline.distilled_sigmas, *(each.model_dump(exclude=sizeless) for each in parts)]
