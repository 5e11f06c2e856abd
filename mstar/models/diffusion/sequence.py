"""Streams such as video, sound and actions, as segments of one sequence of tokens.

The sequence is a matrix as wide as its widest stream, with a mask of what is denoised. A sampler that works
element by element then serves all streams at once, and SP may cut the sequence anywhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.mesh import share, split_sizes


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
        """[tokens, axes]"""

    def mask(self) -> Tensor:
        """In the layout of its latents: true where they are denoised."""
        return torch.ones(self.shape, dtype=torch.bool)

    def condition(self, noise: Tensor) -> Tensor:
        """`noise`, with what is given in place of it wherever the mask is false."""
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
        """Each segment's rows in this rank's run, which may be none."""
        start = -self.own.start
        for segment in self.segments:
            yield segment, slice(max(0, start), max(0, start + segment.tokens))
            start += segment.tokens

    def pack(self, latents_of: Callable[[Segment], Tensor]) -> Tensor:
        """This rank's rows on its device, from each segment's whole latents, which are asked for in order."""
        rows = [each.to_tokens(latents_of(each)) for each in self.segments]
        return self.join(rows)[self.own].to(self.device, copy=True)

    def draw(self, generator: torch.Generator, *, conditioned: bool) -> Tensor:
        def noise(segment: Segment) -> Tensor:
            drawn = torch.randn(segment.shape, generator=generator)
            return segment.condition(drawn) if conditioned else drawn

        return self.pack(noise)

    def join(self, rows: Sequence[Tensor]) -> Tensor:
        """Rows of each segment, padded with zeros to one width."""
        return concatenate(
            [F.pad(x, (0, self.width - x.size(1))) if x.size(1) < self.width else x for x in rows]
        )

    def unpack(self, whole: Tensor) -> dict[str, Tensor]:
        parts = zip(self.segments, whole.split([each.tokens for each in self.segments]), strict=True)
        return {segment.name: segment.to_latents(rows[:, : segment.features]) for segment, rows in parts}


def concatenate(rows: Sequence[Tensor]) -> Tensor:
    """With no copy where there is one."""
    return rows[0] if len(rows) == 1 else torch.cat(list(rows))
