"""The node `dit`: Wan's experts, and the ways in which they are given a picture."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers.attention import Heads
from mstar.layers.rotary import interleave
from mstar.models.diffusion.denoiser import Denoiser, Denoising
from mstar.models.diffusion.sequence import Segment, SequenceShard, Video
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT
from mstar.models.loading import open_transformer
from mstar.models.node import NodeContext
from mstar.models.wan.architecture import WanArchitecture
from mstar.models.wan.model import Wan
from mstar.models.wan.request import WanRequest
from mstar.models.wan.transformer import Memories, Tokens, Transformer, rope_phases


class WanVideo(Video):
    """The noise, and what the transformer is given beside it. A warm-up gives it zeros."""

    def __init__(self, request: WanRequest, architecture: WanArchitecture, given: Any) -> None:
        latents, picture = given or (None, None)
        self.picture: Tensor | None = picture
        super().__init__(
            request,
            architecture.vae,
            architecture.patch_size,
            None if architecture.given_channels else latents,
        )
        self.clean_tokens = len(request.clean_frames) * self.tokens // request.latent_frames
        self.text_length = request.max_sequence_length
        self.channels = torch.zeros(architecture.given_channels, *self.shape[1:])
        if architecture.given_channels and latents is not None:
            # Each channel of the mask is one of the frames that a latent frame stands for.
            self.channels[:FRAMES_PER_LATENT, 0] = 1
            self.channels[FRAMES_PER_LATENT - 1, -1] = request.has_last_image
            self.channels[FRAMES_PER_LATENT:] = latents
        if architecture.clip and self.picture is None:
            count = architecture.transformer.pos_embed_seq_len or architecture.clip.tokens
            self.picture = torch.zeros(count, architecture.clip.hidden_size)


class Conditioning(NamedTuple):
    tokens: Tokens
    given: list[Tensor]  # this rank's patches of any further channels
    memories: list[list[Memories]]  # of each expert


class Dit(Denoiser[WanRequest]):
    reads_only_through_mstar = True
    model: Wan

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        architecture = self.model.architecture
        config, count = architecture.transformer, architecture.transformer.num_attention_heads
        self.heads = Heads(count, count, config.attention_head_dim, context.tp, context.sp, context.device)
        self.head_dim = config.attention_head_dim
        self.experts = [
            Transformer(
                open_transformer(context, folder, experts=architecture.experts),
                config,
                architecture.vae.z_dim,
                self.heads,
                context.tp,
            )
            for folder in architecture.experts
        ]

    def segments(self, request: WanRequest, given: Any) -> list[Segment]:
        return [WanVideo(request, self.model.architecture, given)]

    def condition(self, prompt: Tensor, sequence: SequenceShard) -> Conditioning:
        video, device, dtype = cast(WanVideo, sequence.segments[0]), self.context.device, self.context.dtype
        count = sequence.sizes[self.context.sp.rank]
        clean = min(count, max(0, video.clean_tokens - sequence.own.start))
        tokens = Tokens(
            rope_phases(sequence.positions(), self.heads.head_dim).to(device),
            sequence.sizes,
            [clean, count - clean] if clean else [count],
            # The padding is attended to. It is all zeros, so one row of keys and values stands for it.
            [torch.arange(video.text_length, device=device).clamp_(max=len(prompt))],
        )
        text = F.pad(prompt, (0, 0, 0, 1)).to(device, dtype)
        picture = None if video.picture is None else video.picture.to(device, dtype)
        given = (
            [video.to_tokens(video.channels)[sequence.own].to(device, dtype)] if len(video.channels) else []
        )
        return Conditioning(tokens, given, [expert.remember(text, picture) for expert in self.experts])

    def predict(self, denoising: Denoising[WanRequest], x: Tensor, prompt: Conditioning) -> Tensor:
        return self.predict_together(denoising, x, [prompt])[0]

    def predict_together(
        self, denoising: Denoising[WanRequest], x: Tensor, prompts: Sequence[Conditioning]
    ) -> list[Tensor]:
        tokens, count = Tokens.interleaved([each.tokens for each in prompts]), len(prompts)
        sampler = denoising.sampler
        expert = int(sampler.timesteps[sampler.done] < denoising.request.boundary)
        # A clean first frame is at timestep 0.
        timesteps = F.pad(denoising.times[sampler.done, None], (len(tokens.runs) - 1, 0))
        patches = interleave([torch.cat([x, *prompts[0].given], 1)] * count)
        velocities = self.experts[expert](
            patches, timesteps, tokens, [each.memories[expert] for each in prompts]
        )
        return [velocities[at::count] for at in range(count)]

    def warm_up_prompt(self) -> Tensor:
        return torch.zeros(2, self.model.architecture.transformer.text_dim)
