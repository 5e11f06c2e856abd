"""Patchifying latents into tokens and back, and the tokens' 3-D RoPE (M-RoPE) angles."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers.rotary import rotary_frequencies
from mstar.models.cosmos3.architecture import FRAMES_PER_LATENT, TransformerConfig


@dataclass(frozen=True)
class Grid:
    """Latents of [channels, frames, height, width], cut into square patches in row-major order."""

    config: TransformerConfig
    frames: int
    height: int
    width: int

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        return self.config.latent_channel, self.frames, self.height, self.width

    @property
    def token_shape(self) -> tuple[int, int, int]:
        patch = self.config.latent_patch_size
        return self.frames, math.ceil(self.height / patch), math.ceil(self.width / patch)

    @property
    def tokens(self) -> int:
        return math.prod(self.token_shape)

    def to_tokens(self, latents: Tensor) -> Tensor:
        """[tokens, patch_features]. Patches that reach past an odd edge are filled with zeros."""
        patch = self.config.latent_patch_size
        padded = F.pad(latents, (0, -self.width % patch, 0, -self.height % patch))
        patches = padded.unfold(2, patch, patch).unfold(3, patch, patch)
        return patches.movedim(0, -1).reshape(self.tokens, -1)

    def to_latents(self, tokens: Tensor) -> Tensor:
        patch = self.config.latent_patch_size
        patches = tokens.view(*self.token_shape, patch, patch, -1).movedim(-1, 0)
        padded = patches.transpose(3, 4).flatten(4, 5).flatten(2, 3)
        return padded[..., : self.height, : self.width].contiguous()

    def angles(self, prompt_length: int, fps: float) -> Tensor:
        """Each token's RoPE angles. Its position follows the prompt's, so they depend on `prompt_length`."""
        config = self.config
        time, row, column = (torch.arange(size, dtype=torch.float32) for size in self.token_shape)
        start = prompt_length + config.unified_3d_mrope_temporal_modality_margin
        if config.enable_fps_modulation:
            # Positions are near 15000, where float32 is coarse: keep diffusers' order of operations.
            time = time / (fps / FRAMES_PER_LATENT) * (config.base_fps / FRAMES_PER_LATENT)
        if not config.unified_3d_mrope_reset_spatial_ids:
            row, column = row + start, column + start
        positions = torch.cartesian_prod(time + start, row, column)
        # Interleaved M-RoPE: frequencies cycle through time, height and width, and the rest go to time.
        pairs = range(config.head_dim // 2)
        axes = [pair % 3 if pair // 3 < config.rotary_sections[pair % 3] else 0 for pair in pairs]
        return positions[:, axes] * rotary_frequencies(config.head_dim, config.rope_theta)


def text_angles(config: TransformerConfig, length: int) -> Tensor:
    """A text token has the same position on all three axes."""
    positions = torch.arange(length, dtype=torch.float32)
    return positions.outer(rotary_frequencies(config.head_dim, config.rope_theta))
