"""Wan's decoder on a rank's rows of one strip, a latent frame at a time. diffusers' modules hold the weights.

Tensors are [frames, rows, columns, channels]: the layout that convolution kernels work in, and in which a
channel norm is one kernel. Several ranks share the rows, and before each convolution neighbours exchange the
one row that it reaches.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.distributed import CommGroup
from mstar.models.diffusion.vae.strips import Strip

EARLIER = 2  # the frames before its own that a causal convolution sees


class StripDecoder:
    """It has its own causal history, since the module's would mix up requests."""

    def __init__(self, decoder: Any, strip: Strip, group: CommGroup, *, has_later_frames: bool) -> None:
        self.shares = strip.shares(group.world_size)  # by rank
        self.frames_done = 0
        self.history: dict[nn.Module, Tensor] | None = {} if has_later_frames else None
        # A rank that has no rows repeats the last's, which it does not send, to keep in step.
        self._share = self.shares[min(group.rank, len(self.shares) - 1)]
        self._decoder, self._group, holders = decoder, group, range(len(self.shares))
        self._neighbours = [
            x for x in (group.rank - 1, group.rank + 1) if x in holders and group.rank in holders
        ]
        self._halo = int(len(holders) > 1)

    def __call__(self, latent: Tensor) -> Tensor:
        """From [1, channels, 1, rows, columns], make this rank's rows of the next frames, in that layout."""
        decoder, everything, held = self._decoder, range(latent.size(3)), self._share.latent
        x = self._convolve(decoder.conv_in, _crop(latent[0].movedim(0, -1), everything, held))
        (before, after), (attention,) = decoder.mid_block.resnets, decoder.mid_block.attentions
        # Attention needs all rows, and costs so little that every rank does all of it.
        x = attention(self._all_rows(self._residual(before, x)).movedim(-1, 0)[None])[0].movedim(0, -1)
        x = self._residual(after, _crop(x, everything, held).contiguous())
        for stage, rows in zip(decoder.up_blocks, self._share.inputs, strict=True):
            x = _crop(x, held, rows).clone() if rows != held else x  # a view would keep all rows alive
            shortcut = getattr(stage, "avg_shortcut", None)
            entered = x if shortcut else None
            for block in stage.resnets:
                x = self._residual(block, x)
            if (
                upsampler := getattr(stage, "upsampler", None)
                or (getattr(stage, "upsamplers", None) or [None])[0]
            ):
                x = self._upsample(upsampler, x)
            if entered is not None:
                _add_duplicated(x, entered, shortcut)
            scale = x.size(1) // len(rows)
            held = range(scale * rows.start, scale * rows.stop)
        x = self._convolve(decoder.conv_out, x, decoder.norm_out)
        self.frames_done += 1
        return _crop(x, held, self._share.output).movedim(-1, 0)[None]

    def _residual(self, block: Any, x: Tensor) -> Tensor:
        update = self._convolve(block.conv2, self._convolve(block.conv1, x, block.norm1), block.norm2)
        if isinstance(shortcut := block.conv_shortcut, nn.Identity):
            return update.add_(x)
        return update.add_(F.linear(x, shortcut.weight.flatten(1), shortcut.bias))

    def _convolve(self, layer: Any, x: Tensor, norm: Any = None) -> Tensor:
        """Run a causal 3x3x3 convolution, after any norm and SiLU, which write straight into its input."""
        earlier = 0 if self.frames_done == 0 else EARLIER
        padded, own = self._new_input(x, earlier + len(x), *x.shape[1:])
        if norm:
            channels = x.size(3)  # the module's floor under a norm is 1e-12
            torch.ops.aten.silu.out(
                F.rms_norm(x, [channels], norm.gamma.flatten(), 1e-24 / channels), out=own[earlier:]
            )
        else:
            own[earlier:] = x
        self._fill_halos(padded[earlier:])
        if not earlier:  # the frames before the first are zeros
            if self.history is not None:
                self.history[layer] = F.pad(padded, (0, 0, 0, 0, 0, 0, 1, 0))
            return self._convolve_frames(padded, layer.weight[:, :, -1], layer.bias)
        return self._convolve_in_time(layer, padded, (0, 1 - self._halo, 1))

    def _upsample(self, layer: Any, x: Tensor) -> Tensor:
        frames, rows, columns, channels = x.shape
        phases = x[:, None]
        if layer.mode == "upsample3d" and self.frames_done:  # the first latent frame stays one frame
            padded = x.new_empty(EARLIER + frames, *x.shape[1:])
            padded[EARLIER:] = x
            phases = (
                self._convolve_in_time(layer.time_conv, padded, (0, 0, 0)).unflatten(3, (2, -1)).movedim(3, 1)
            )
        padded, own = self._new_input(x, frames * phases.size(1), 2 * rows, 2 * columns, channels)
        own.view(frames, -1, rows, 2, columns, 2, channels).copy_(phases[:, :, :, None, :, None])
        self._fill_halos(padded)
        return self._convolve_frames(padded, layer.resample[1].weight, layer.resample[1].bias)

    def _convolve_in_time(self, layer: Any, padded: Tensor, padding: tuple[int, int, int]) -> Tensor:
        """`padded` begins with room for the earlier frames."""
        assert self.history is not None
        padded[:EARLIER] = self.history.pop(layer, 0)
        self.history[layer] = padded[-EARLIER:].clone()
        result = torch.conv3d(
            padded[None].movedim(-1, 1), layer.weight, layer.bias, (1, 1, 1), padding, (1, 1, 1), 1
        )
        return result[0].movedim(0, -1).contiguous()

    def _convolve_frames(self, padded: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (
            F.conv2d(padded.movedim(-1, 1), weight, bias, 1, (1 - self._halo, 1)).movedim(1, -1).contiguous()
        )

    def _new_input(self, like: Tensor, frames: int, rows: int, *rest: int) -> tuple[Tensor, Tensor]:
        """Return a convolution's input, and a view of it without the halos."""
        padded = like.new_empty(frames, rows + 2 * self._halo, *rest)
        return padded, padded.narrow(1, self._halo, rows)

    def _fill_halos(self, padded: Tensor) -> None:
        if self._halo:
            rank = self._group.rank
            sends = {peer: padded[:, 1 if peer < rank else -2] for peer in self._neighbours}
            received = self._group.exchange(sends, {peer: row.shape for peer, row in sends.items()}, padded)
            padded[:, 0], padded[:, -1] = received.get(rank - 1, 0), received.get(rank + 1, 0)

    def _all_rows(self, x: Tensor) -> Tensor:
        sizes = [len(each.latent) for each in self.shares] + [0] * (self._group.world_size - len(self.shares))
        return self._group.all_gather(x[:, : sizes[self._group.rank]], 1, sizes)


def _add_duplicated(x: Tensor, entered: Tensor, shortcut: Any) -> None:
    """Add a stage's input, whose channels are spread over the new frames, rows and columns."""
    frames, rows, columns, _ = entered.shape
    spread = entered if shortcut.repeats == 1 else entered.repeat_interleave(shortcut.repeats, 3)
    spread = spread.unflatten(3, (-1, shortcut.factor_t, 2, 2)).permute(0, 4, 1, 5, 2, 6, 3)
    phases = len(x) // frames  # the first latent frame has only the last
    x.view(frames, phases, rows, 2, columns, 2, -1).add_(spread[:, -phases:])


def _crop(x: Tensor, held: range, wanted: range) -> Tensor:
    return x.narrow(1, wanted.start - held.start, len(wanted))
