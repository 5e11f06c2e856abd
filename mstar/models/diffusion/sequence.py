"""Streams such as video, sound and actions, as segments of one sequence of tokens.

The sequence is a matrix as wide as its widest stream, with a mask of what is denoised. A sampler that works
element by element then serves all streams at once, and SP may cut the sequence anywhere.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.mesh import share, split_sizes
from mstar.models.diffusion.request import DiffusionRequest
from mstar.models.diffusion.vae.config import VaeConfig


class Segment(ABC):
    """One stream. Its latents have its own layout, and its tokens are [tokens, features]."""

    name: str
    shape: tuple[int, ...]  # of its latents
    tokens: int
    features: int

    @abstractmethod
    def to_tokens(self, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def to_latents(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def positions(self) -> Tensor:
        """Return each token's time, row and column, as [tokens, 3]."""

    def mask(self) -> Tensor:
        """Say which of its latents are denoised."""
        return torch.ones(self.shape, dtype=torch.bool)

    def noise(self, generator: torch.Generator) -> Tensor:
        return torch.randn(self.shape, generator=generator)

    def condition(self, noise: Tensor) -> Tensor:
        """Put what is given in place of the noise, wherever the mask is false."""
        return noise

    def export(self, latents: Tensor) -> Tensor | bytes:
        """Return its denoised latents as the flow is to get them. The flow cannot read a tensor."""
        return latents


class Video(Segment):
    """Latents of [channels, frames, height, width], cut into square patches in row-major order."""

    name = "vision"

    def __init__(self, request: DiffusionRequest, vae: VaeConfig, patch: int, given: Tensor | None) -> None:
        """The request's `clean_frames` come from the latents `given`, which may be larger than its own."""
        self._height, self._width = (
            side // vae.scale_factor_spatial for side in (request.height, request.width)
        )
        self._patch, self._given, self._clean = patch, given, list(request.clean_frames)
        self.grid = request.latent_frames, math.ceil(self._height / patch), math.ceil(self._width / patch)
        self.shape = vae.z_dim, request.latent_frames, self._height, self._width
        self.tokens, self.features = math.prod(self.grid), vae.z_dim * patch**2
        self.times = torch.arange(float(request.latent_frames))

    def to_tokens(self, latents: Tensor) -> Tensor:
        """Patches that reach past an odd edge are filled with zeros."""
        patch = self._patch
        padded = F.pad(latents, (0, -self._width % patch, 0, -self._height % patch))
        patches = padded.unfold(2, patch, patch).unfold(3, patch, patch)
        return patches.movedim(0, -1).reshape(self.tokens, -1)

    def to_latents(self, tokens: Tensor) -> Tensor:
        patches = tokens.view(*self.grid, self._patch, self._patch, -1).movedim(-1, 0)
        padded = patches.transpose(3, 4).flatten(4, 5).flatten(2, 3)
        return padded[..., : self._height, : self._width].contiguous()

    def positions(self) -> Tensor:
        return torch.cartesian_prod(self.times, *(torch.arange(float(size)) for size in self.grid[1:]))

    def mask(self) -> Tensor:
        return super().mask().index_fill_(1, torch.tensor(self._clean, dtype=torch.long), False)

    def condition(self, noise: Tensor) -> Tensor:
        if self._given is not None:
            noise[:, self._clean] = self._given[:, self._clean, : self._height, : self._width]
        return noise


class SequenceShard:
    """One SP rank's run of the tokens. Noise is drawn whole, so that it is the same on any mesh."""

    def __init__(self, segments: Sequence[Segment], sp_size: int, sp_rank: int, device: torch.device) -> None:
        self.segments = segments
        self.width = max(each.features for each in segments)
        self.device = device
        tokens = sum(each.tokens for each in segments)
        self.sizes = split_sizes(tokens, sp_size)  # of each rank's run
        mine = share(range(tokens), sp_size, sp_rank)
        self.own = slice(mine.start, mine.stop)
        self.mask = self.pack(lambda segment: segment.mask())
        self.is_noisy = self.mask.any(1, keepdim=True)

    def spans(self) -> Iterator[tuple[Segment, slice]]:
        """Yield each segment with its rows in this rank's run, which may be none."""
        start = -self.own.start
        for segment in self.segments:
            yield segment, slice(max(0, start), max(0, start + segment.tokens))
            start += segment.tokens

    def positions(self) -> Tensor:
        """Return the positions of this rank's tokens, on the host."""
        return torch.cat([each.positions() for each in self.segments])[self.own]

    def pack(self, latents_of: Callable[[Segment], Tensor]) -> Tensor:
        """Return this rank's rows of each segment's whole latents, which are asked for in order."""
        rows = [each.to_tokens(latents_of(each)) for each in self.segments]
        return self.join(rows)[self.own].to(self.device, copy=True)

    def draw(self, generator: torch.Generator, *, conditioned: bool) -> Tensor:
        def noise(segment: Segment) -> Tensor:
            drawn = segment.noise(generator)
            return segment.condition(drawn) if conditioned else drawn

        return self.pack(noise)

    def join(self, rows: Sequence[Tensor]) -> Tensor:
        """Join rows of each segment, padded with zeros to one width."""
        return concatenate(
            [F.pad(x, (0, self.width - x.size(1))) if x.size(1) < self.width else x for x in rows]
        )

    def unpack(self, whole: Tensor) -> dict[str, Tensor | bytes]:
        parts = zip(self.segments, whole.split([each.tokens for each in self.segments]), strict=True)
        return {each.name: each.export(each.to_latents(rows[:, : each.features])) for each, rows in parts}


def concatenate(rows: Sequence[Tensor]) -> Tensor:
    """Join them, with no copy where there is only one."""
    return rows[0] if len(rows) == 1 else torch.cat(list(rows))
