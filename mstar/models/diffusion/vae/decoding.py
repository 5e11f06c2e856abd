"""Running diffusers' Wan decoder on a rank's share of a clip, one latent frame of one strip at a time."""

import contextlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import CACHE_T, WanCausalConv3d, unpatchify
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.convolution import best_conv3d
from mstar.models.diffusion.vae.config import frames_in
from mstar.models.diffusion.vae.half import HalfVae
from mstar.models.diffusion.vae.halos import HaloExchange, gather_rows
from mstar.models.diffusion.vae.strips import Strip


class ClipDecoder:
    """At most four frames are ever held as floats. The group's first rank collects them all as bytes."""

    def __init__(self, vae: HalfVae, latents: Tensor, strips: int, group: CommGroup) -> None:
        self._group, self._patch, device = group, vae.config.patch_size or 1, vae.mean.device
        (_, count, rows, columns), scale = latents.shape, vae.config.scale_factor_spatial
        convolution = vae.module.post_quant_conv
        latents = (latents.to(device) / vae.inverse_std + vae.mean).to(convolution.weight.dtype)
        self._latents: tuple[Tensor, ...] = convolution(latents[None]).split(1, 2)
        self.strips = [  # those that are still to finish
            StripDecoder(
                vae.module.decoder, Strip.of(vae.config, rows, strips, at), group, has_later_frames=count > 1
            )
            for at in range(strips)
        ]
        self._total = torch.zeros(1, device=device)  # of this rank's pixels, so finite only if they all are
        shape = frames_in(count), scale * rows, scale * columns, 3
        self.frames = np.empty(shape, np.uint8) if group.rank == 0 else None

    def decode_next(self) -> None:
        decode, patch = self.strips[0], self._patch
        at, rows = decode.frames_done, [each.output for each in decode.shares]
        with best_conv3d(self._latents[at]):
            pixels = unpatchify(decode(self._latents[at]), patch)[0].float()
        self._total += pixels.sum()
        levels = pixels.mul_(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().byte().movedim(0, -1)
        parts, end = self._collect(levels, [patch * len(each) for each in rows]), frames_in(at + 1)
        if self.frames is not None:
            frames = self.frames[end - len(levels) : end, patch * rows[0].start : patch * rows[-1].stop]
            torch.from_numpy(frames).copy_(torch.cat(parts, 1))
        if decode.frames_done == len(self._latents):
            del self.strips[0]

    def is_finite(self) -> bool:
        """Whether all pixels of all ranks were. It waits for the device, so ask once for a clip."""
        return bool(self._group.all_reduce(self._total).isfinite())

    def _collect(self, levels: Tensor, heights: list[int]) -> list[Tensor]:
        """Return, on the first rank, the rows of each rank that has some."""
        group, (frames, _, *rest) = self._group, levels.shape
        if group.rank > 0:
            group.exchange({0: levels} if group.rank < len(heights) else {}, {}, levels)
            return []
        shapes = {rank: (frames, height, *rest) for rank, height in enumerate(heights) if rank > 0}
        return [levels, *group.exchange({}, shapes, levels).values()]


class StripDecoder:
    """Decodes one request with its own causal history, since the module's would mix up requests."""

    def __init__(self, decoder: Any, strip: Strip, group: CommGroup, *, has_later_frames: bool) -> None:
        self.shares = strip.shares(group.world_size)  # by rank
        # A rank that has none repeats the last, whose rows it does not send, to keep in step.
        self._share = self.shares[min(group.rank, len(self.shares) - 1)]
        self._group = group
        self.frames_done = 0
        convolutions = sum(isinstance(module, WanCausalConv3d) for module in decoder.modules())
        self.history: list[Any] | None = [None] * convolutions if has_later_frames else None
        self._decoder = decoder

    def __call__(self, latent: Tensor) -> Tensor:
        """Return this rank's rows of the frames that the next latent frame stands for."""
        is_shared = self._group.world_size > 1
        with HaloExchange(self._group, len(self.shares)) if is_shared else contextlib.nullcontext():
            return self._decode(latent)

    def _decode(self, latent: Tensor) -> Tensor:
        decoder, cache = self._decoder, {"feat_cache": self.history, "feat_idx": [0]}
        everything, held = range(latent.size(3)), self._share.latent
        x = self._convolve(decoder.conv_in, _crop(latent, everything, held), -2)
        (before, after), (attention,) = decoder.mid_block.resnets, decoder.mid_block.attentions
        # Attention needs all rows, and costs so little that every rank does all of it.
        x = gather_rows(self._group, before(x, **cache), [each.latent for each in self.shares])
        x = after(_crop(attention(x), everything, held), **cache)
        for stage, rows in zip(decoder.up_blocks, self._share.inputs, strict=True):
            if rows != held:
                x = _crop(x, held, rows).clone()  # a view would keep all rows alive
            x = stage(x, **cache, first_chunk=not self.frames_done)
            scale = x.size(3) // len(rows)
            held = range(scale * rows.start, scale * rows.stop)
        x = F.silu(decoder.norm_out(x))
        x = self._convolve(decoder.conv_out, x, -1)
        self.frames_done += 1
        return _crop(x, held, self._share.output)

    def _convolve(self, convolution: Any, x: Tensor, slot: int) -> Tensor:
        """diffusers' blocks fill the history from its start, so ours use its last slots."""
        earlier = None
        if self.history is not None:
            earlier, recent = self.history[slot], x[:, :, -CACHE_T:]
            joined = recent if earlier is None else torch.cat([earlier[:, :, -1:], recent], 2)
            self.history[slot] = joined[:, :, -CACHE_T:].clone()
        result: Tensor = convolution(x, earlier)
        return result


def _crop(x: Tensor, held: range, wanted: range) -> Tensor:
    return x.narrow(3, wanted.start - held.start, len(wanted))
