"""Strips: decoding a clip's rows in pieces that need less memory, and give the same pixels.

Past its one attention, the decoder only has 3x3 convolutions, and each lets a row see one row further.
So a strip is decoded with a *halo* of just the rows that can reach it, which shrinks from stage to stage.
Nothing is blended, as it is between the tiles of diffusers' `enable_tiling`.
Several ranks share a strip without such overlap, since they exchange their edges.
"""

from dataclasses import dataclass
from itertools import pairwise

from mstar.mesh import share
from mstar.models.diffusion.vae.config import VaeConfig

MOST_STRIPS = 16  # with more, the halos are most of the work and of the memory


@dataclass(frozen=True)
class Strip:
    """Rows, each at the resolution of its place in the decoder. All stages but the last double them."""

    latent: range  # of the blocks before the first stage
    inputs: tuple[range, ...]  # of each stage, halo included
    output: range

    @classmethod
    def of(cls, config: VaeConfig, latent_rows: int, count: int, index: int) -> "Strip":
        last = len(config.dim_mult) - 1
        own = share(range(latent_rows), count, index)
        output = range(own.start << last, own.stop << last)
        inputs: list[range] = []
        start, stop = output.start, output.stop
        for stage in reversed(range(last + 1)):
            start, stop = start - 1, stop + 1  # for the convolution that ends the decoder, or an upsampler
            if stage < last:
                start, stop = start // 2, -(-stop // 2)
            reach = 2 * (config.num_res_blocks + 1)
            start, stop = max(0, start - reach), min(latent_rows << stage, stop + reach)
            inputs.insert(0, range(start, stop))
        return cls(range(latent_rows), tuple(inputs), output)

    def shares(self, ranks: int) -> list["Strip"]:
        """Cut it for as many ranks as it has latent rows. The first and the last also hold the halo."""
        last = len(self.inputs) - 1
        own = range(self.output.start >> last, self.output.stop >> last)
        count = min(ranks, len(own))
        cuts = [0, *(share(own, count, at).start for at in range(1, count)), len(self.latent)]
        return [self._within(*each) for each in pairwise(cuts)]

    def _within(self, start: int, stop: int) -> "Strip":
        def cut(rows: range, stage: int) -> range:
            return range(max(rows.start, start << stage), min(rows.stop, stop << stage))

        inputs = tuple(cut(rows, stage) for stage, rows in enumerate(self.inputs))
        return Strip(cut(self.latent, 0), inputs, cut(self.output, len(inputs) - 1))
