"""How many bytes of weights a rank holds, from the configs alone. Norms and biases are too small to count."""

from collections.abc import Sequence
from itertools import pairwise

from mstar.mesh import HeadShare, share
from mstar.models.cosmos3.architecture import TIME_FEATURES, TransformerConfig, VaeConfig

CUBE = 27  # the taps of a 3x3x3 convolution


def transformer_bytes(config: TransformerConfig, tp_size: int, tp_rank: int, width: int) -> int:
    """The matrices of a TP rank, at `width` bytes each."""
    heads = HeadShare.whole(config.num_attention_heads, config.num_key_value_heads).part(tp_size, tp_rank)
    columns = len(share(range(config.intermediate_size), tp_size, tp_rank))
    kv = 2 * len(heads.kv) * config.head_dim
    layer = (
        kv + 2 * len(heads.queries) * config.head_dim + (3 if config.hidden_act == "silu" else 2) * columns
    )
    layers = (2 * config.num_hidden_layers - 1) * layer + kv  # the last text layer gives only K and V
    rows = layers + len(share(range(config.vocab_size), tp_size, tp_rank)) + 2 * config.patch_features
    return config.hidden_size * (rows * width + (TIME_FEATURES + config.hidden_size) * 4)


def encoder_bytes(config: VaeConfig, width: int) -> int:
    channels = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    ends = config.in_channels * channels[0] + 2 * config.z_dim * channels[-1]
    stages = _stages(channels, config.num_res_blocks, [9 + 3 * each for each in config.temperal_downsample])
    return width * (CUBE * ends + stages + _middle(channels[-1]) + (2 * config.z_dim) ** 2)


def decoder_bytes(config: VaeConfig, width: int) -> int:
    base = config.decoder_base_dim or config.base_dim
    channels = [base * factor for factor in (config.dim_mult[-1], *reversed(config.dim_mult))]
    ends = config.z_dim * channels[0] + config.in_channels * channels[-1]
    resamplers = [9 + 6 * each for each in reversed(config.temperal_downsample)]
    stages = _stages(channels, config.num_res_blocks + 1, resamplers)
    return width * (CUBE * ends + stages + _middle(channels[0]) + config.z_dim**2)


def _stages(channels: Sequence[int], blocks: int, resampler_taps: Sequence[int]) -> int:
    """Residual blocks of two convolutions, then in all stages but the last a resampler."""
    return sum(
        (CUBE + (inputs != outputs)) * inputs * outputs + (CUBE * (2 * blocks - 1) + taps) * outputs**2
        for (inputs, outputs), taps in zip(pairwise(channels), [*resampler_taps, 0], strict=False)
    )


def _middle(channels: int) -> int:
    """Two residual blocks around an attention."""
    return (4 * CUBE + 4) * channels**2
