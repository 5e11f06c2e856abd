"""The bytes of each half's weights, computed without torch. Norms and biases, under 1%, are left out."""

from collections.abc import Sequence
from itertools import pairwise

from mstar.models.diffusion.wan.config import VaeConfig

CUBE = 27  # the taps of a 3x3x3 convolution


def encoder_bytes(config: VaeConfig, itemsize: int) -> int:
    channels = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    ends = config.in_channels * channels[0] + 2 * config.z_dim * channels[-1]
    stages = _stages(channels, config.num_res_blocks, [9 + 3 * each for each in config.temperal_downsample])
    return itemsize * (CUBE * ends + stages + _middle(channels[-1]) + (2 * config.z_dim) ** 2)


def decoder_bytes(config: VaeConfig, itemsize: int) -> int:
    base = config.decoder_base_dim or config.base_dim
    channels = [base * factor for factor in (config.dim_mult[-1], *reversed(config.dim_mult))]
    ends = config.z_dim * channels[0] + config.in_channels * channels[-1]
    resamplers = [9 + 6 * each for each in reversed(config.temperal_downsample)]
    stages = _stages(channels, config.num_res_blocks + 1, resamplers)
    return itemsize * (CUBE * ends + stages + _middle(channels[0]) + config.z_dim**2)


def _stages(channels: Sequence[int], blocks: int, resampler_taps: Sequence[int]) -> int:
    """Residual blocks of two convolutions, then in all stages but the last a resampler."""
    return sum(
        (CUBE + (inputs != outputs)) * inputs * outputs + (CUBE * (2 * blocks - 1) + taps) * outputs**2
        for (inputs, outputs), taps in zip(pairwise(channels), [*resampler_taps, 0], strict=False)
    )


def _middle(channels: int) -> int:
    """Two residual blocks around an attention."""
    return (4 * CUBE + 4) * channels**2
