"""`ClipDecoder`: decoding a rank's share of a clip, one latent frame of one strip at a time."""

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.layers.convolution import best_conv3d
from mstar.models.diffusion.vae.config import frames_in
from mstar.models.diffusion.vae.half import HalfVae
from mstar.models.diffusion.vae.strip_decoder import StripDecoder
from mstar.models.diffusion.vae.strips import Strip


class ClipDecoder:
    """At most four frames are ever held as floats. The group's first rank collects them all as bytes."""

    def __init__(self, vae: HalfVae, latents: Tensor, strips: int, group: CommGroup, tail: int = 0) -> None:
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
        self._tail_start = shape[0] - tail
        self.tail = torch.empty(tail * (group.rank == 0), *shape[1:], device="cpu")  # unrounded, in -1..1
        self.frames_done = 0  # of which all rows are there

    def decode_next(self) -> None:
        decode, patch = self.strips[0], self._patch
        at, rows = decode.frames_done, [each.output for each in decode.shares]
        with best_conv3d(self._latents[at]):
            pixels = unpatchify(decode(self._latents[at]), patch)[0].float()
        self._total += pixels.sum()
        heights, end = [patch * len(each) for each in rows], frames_in(at + 1)
        strip = slice(patch * rows[0].start, patch * rows[-1].stop)
        if (in_tail := end - self._tail_start) > 0:
            exact = pixels[:, -in_tail:].clamp(-1, 1).movedim(0, -1)
            if parts := self._collect(exact, heights):
                self.tail[in_tail - len(exact) : in_tail, strip] = torch.cat(parts, 1).cpu()
        levels = pixels.mul_(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().byte().movedim(0, -1)
        parts = self._collect(levels, heights)
        if self.frames is not None:
            frames = self.frames[end - len(levels) : end, strip]
            torch.from_numpy(frames).copy_(torch.cat(parts, 1))
        self.frames_done = end if len(self.strips) == 1 else 0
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
