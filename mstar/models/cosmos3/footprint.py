"""Weight memory per rank, computed without torch for `mstar plan`.

The transformer's is exact. The VAE's leaves out norms and biases, which are under 1%.
"""

from collections.abc import Sequence
from itertools import pairwise

from mstar.mesh import HeadShare, share
from mstar.models.cosmos3.architecture import TIME_FEATURES, TransformerConfig, VaeConfig

CUBE = 27  # the taps of a 3x3x3 convolution


def transformer_bytes(config: TransformerConfig, tp_size: int, tp_rank: int, itemsize: int) -> int:
    """The bytes of `Transformer.parameters()` on a TP rank, at `itemsize` bytes per element."""
    heads = HeadShare.whole(config.num_attention_heads, config.num_key_value_heads).part(tp_size, tp_rank)
    hidden, head_dim, bias = config.hidden_size, config.head_dim, int(config.attention_bias)
    q, kv = len(heads.queries) * head_dim, 2 * len(heads.kv) * head_dim
    columns = len(share(range(config.intermediate_size), tp_size, tp_rank))
    mlp = (3 if config.hidden_act == "silu" else 2) * columns * hidden

    # A layer in two parts, since the last text layer has only the first. Each includes one hidden-size norm.
    kv_part = hidden + kv * (hidden + bias)
    rest = q * (hidden + bias) + (q + bias) * hidden + hidden + mlp
    text_q_norm = head_dim if config.qk_norm_for_text else 0
    text_k_norm = head_dim if config.qk_norm_for_text or config.use_und_k_norm_for_gen else 0
    layers = config.num_hidden_layers
    text = layers * (kv_part + text_k_norm) + (layers - 1) * (rest + text_q_norm)
    generation = layers * (kv_part + rest + 2 * head_dim) + hidden

    embedding = len(share(range(config.vocab_size), tp_size, tp_rank)) * hidden
    patch_projections = (config.patch_features + 1) * hidden + (hidden + 1) * config.patch_features
    time_embedder = (TIME_FEATURES + 1) * hidden + (hidden + 1) * hidden  # always float32
    return (text + generation + embedding + patch_projections) * itemsize + time_embedder * 4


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
