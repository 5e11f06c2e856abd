"""Running diffusers' Wan decoder on a rank's share of one strip, one latent frame at a time."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import CACHE_T, WanCausalConv3d
from torch import Tensor

from mstar.distributed import CommGroup
from mstar.models.diffusion.wan.halos import HaloExchange, gather_rows
from mstar.models.diffusion.wan.strips import Strip


class StripDecoder:
    """It has its own history of the causal convolutions. The module's would mix up interleaved requests."""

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
        """This rank's rows of the frames that the next latent frame stands for."""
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
