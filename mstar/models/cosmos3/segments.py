"""Cosmos3's streams as segments, and their tokens' 3-D RoPE (M-RoPE) angles."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers.rotary import rotary_frequencies
from mstar.models.cosmos3.architecture import TransformerConfig
from mstar.models.diffusion.sequence import Segment
from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT


class Vision(Segment):
    """Latents of [channels, frames, height, width], cut into square patches in row-major order."""

    name = "vision"

    def __init__(
        self,
        config: TransformerConfig,
        size: Sequence[int],
        fps: float,
        given: Tensor | None = None,
        clean_frames: Sequence[int] = (),
    ) -> None:
        """`clean_frames` come from the latents `given`, which may be larger than `size`."""
        frames, self._height, self._width = size
        self._patch = patch = config.latent_patch_size
        self._grid = frames, math.ceil(self._height / patch), math.ceil(self._width / patch)
        self._times = _times(config, frames, fps / FRAMES_PER_LATENT, FRAMES_PER_LATENT)
        self._given, self._clean = given, list(clean_frames)
        self.shape = config.latent_channel, *size
        self.tokens, self.features = math.prod(self._grid), config.patch_features

    def to_tokens(self, latents: Tensor) -> Tensor:
        """Patches that reach past an odd edge are filled with zeros."""
        patch = self._patch
        padded = F.pad(latents, (0, -self._width % patch, 0, -self._height % patch))
        patches = padded.unfold(2, patch, patch).unfold(3, patch, patch)
        return patches.movedim(0, -1).reshape(self.tokens, -1)

    def to_latents(self, tokens: Tensor) -> Tensor:
        patches = tokens.view(*self._grid, self._patch, self._patch, -1).movedim(-1, 0)
        padded = patches.transpose(3, 4).flatten(4, 5).flatten(2, 3)
        return padded[..., : self._height, : self._width].contiguous()

    def positions(self) -> Tensor:
        return torch.cartesian_prod(self._times, *(torch.arange(float(size)) for size in self._grid[1:]))

    def mask(self) -> Tensor:
        return super().mask().index_fill_(1, torch.tensor(self._clean, dtype=torch.long), False)

    def condition(self, noise: Tensor) -> Tensor:
        if self._given is not None:
            noise[:, self._clean] = self._given[:, self._clean, : self._height, : self._width]
        return noise


class Sound(Segment):
    """Latents of [channels, time]."""

    name = "sound"

    def __init__(self, config: TransformerConfig, tokens: int) -> None:
        assert config.sound_dim
        self.tokens, self.features = tokens, config.sound_dim
        self.shape = self.features, tokens
        self._times = _times(config, tokens, config.sound_latent_fps, 1)

    def to_tokens(self, latents: Tensor) -> Tensor:
        return latents.T

    def to_latents(self, tokens: Tensor) -> Tensor:
        return tokens.T.contiguous()

    def positions(self) -> Tensor:
        return F.pad(self._times[:, None], (0, 2))


class Actions(Segment):
    """[steps, the model's width], of which a domain uses the first `width`. Step i leads to frame i + 1.

    The steps may be `given`. A robot's `state` is a further given row before them, at frame 0.
    """

    name = "action"

    def __init__(
        self,
        config: TransformerConfig,
        fps: float,
        domain: int,
        steps: int,
        width: int,
        given: Sequence[Sequence[float]] | None,
        state: Sequence[float] | None = None,
    ) -> None:
        assert config.action_dim
        self.domain, self.tokens, self.features = domain, steps + bool(state), config.action_dim
        self.shape = self.tokens, self.features
        self._times = _times(config, self.tokens, fps, FRAMES_PER_LATENT, first=0 if state else 1)
        self._width, self._given = width, [state] if state else given or []

    def to_tokens(self, latents: Tensor) -> Tensor:
        return latents

    def to_latents(self, tokens: Tensor) -> Tensor:
        return tokens.contiguous()

    def positions(self) -> Tensor:
        return F.pad(self._times[:, None], (0, 2))

    def mask(self) -> Tensor:
        is_denoised = torch.arange(self.tokens)[:, None] >= len(self._given)
        return is_denoised & (torch.arange(self.features) < self._width)

    def condition(self, noise: Tensor) -> Tensor:
        given = torch.tensor(self._given, dtype=noise.dtype).view(-1, self._width)
        used = torch.cat([given, noise[len(given) :, : self._width]])
        return F.pad(used, (0, self.features - self._width))


def _times(
    config: TransformerConfig, count: int, rate: float, frames_per_unit: int, first: int = 0
) -> Tensor:
    """Of `count` tokens at `rate` a second, in units of that many frames at the model's own frame rate."""
    times = torch.arange(float(count)) + first
    # Positions are near 15000, where float32 is coarse: keep diffusers' order of operations.
    is_modulated = config.enable_fps_modulation and count > 1
    return times / rate * (config.base_fps / frames_per_unit) if is_modulated else times


def angles(config: TransformerConfig, positions: Tensor, prompt_length: int) -> Tensor:
    """Of generated tokens. Their positions follow the prompt's."""
    start = prompt_length + config.unified_3d_mrope_temporal_modality_margin
    across = 0 if config.unified_3d_mrope_reset_spatial_ids else start
    # Interleaved M-RoPE: frequencies cycle through time, height and width, and the rest go to time.
    pairs = range(config.head_dim // 2)
    axes = [pair % 3 if pair // 3 < config.rotary_sections[pair % 3] else 0 for pair in pairs]
    shifted = positions + torch.tensor([start, across, across])
    return shifted[:, axes] * rotary_frequencies(config.head_dim, config.rope_theta)


def text_angles(config: TransformerConfig, length: int) -> Tensor:
    """A text token has the same position on all three axes."""
    positions = torch.arange(length, dtype=torch.float32)
    return positions.outer(rotary_frequencies(config.head_dim, config.rope_theta))
