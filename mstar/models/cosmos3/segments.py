"""Cosmos3's streams as segments, and their tokens' 3-D RoPE (M-RoPE) angles."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers.rotary import rotary_frequencies
from mstar.models.cosmos3.actions import flip_gripper
from mstar.models.cosmos3.architecture import Cosmos3Architecture, TransformerConfig
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.diffusion.sequence import Segment, Video
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT


class Vision(Video):
    def __init__(
        self, request: Cosmos3Request, architecture: Cosmos3Architecture, given: Tensor | None
    ) -> None:
        super().__init__(request, architecture.vae, architecture.patch_size, given)
        rate = request.fps / FRAMES_PER_LATENT
        self.times = _times(architecture.transformer, request.latent_frames, rate, FRAMES_PER_LATENT)
        self._earlier_chunks = request.chunk_index

    def noise(self, generator: torch.Generator) -> Tensor:
        """The chunks of a long video draw from one generator in turn."""
        for _ in range(self._earlier_chunks):
            super().noise(generator)
        return super().noise(generator)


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

    The steps may be given. A robot's state is a further given row before them, at frame 0.
    """

    name = "action"

    def __init__(self, config: TransformerConfig, request: Cosmos3Request) -> None:
        assert config.action_dim and request.action_chunk_size and request.raw_action_dim
        state = request.robot_state and flip_gripper(request.robot_state)
        self.domain, self.features = request.domain, config.action_dim
        self.tokens = request.action_chunk_size + bool(state)
        self.shape = self.tokens, self.features
        self._times = _times(config, self.tokens, request.fps, FRAMES_PER_LATENT, first=0 if state else 1)
        self._width, self._given = request.raw_action_dim, [state] if state else request.action or []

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

    def export(self, latents: Tensor) -> bytes:
        return latents.numpy().astype("<f4").tobytes()


def _times(
    config: TransformerConfig, count: int, rate: float, frames_per_unit: int, first: int = 0
) -> Tensor:
    """Place `count` tokens at `rate` a second, in units of that many frames at the model's own rate."""
    times = torch.arange(float(count)) + first
    # Positions are near 15000, where float32 is coarse: keep diffusers' order of operations.
    is_modulated = config.enable_fps_modulation and count > 1
    return times / rate * (config.base_fps / frames_per_unit) if is_modulated else times


def angles(config: TransformerConfig, positions: Tensor, prompt_length: int) -> Tensor:
    """Return the angles of generated tokens, whose positions follow the prompt's."""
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
