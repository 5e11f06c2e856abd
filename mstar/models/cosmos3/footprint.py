"""The bytes of the transformer's and the sound decoder's weights, computed without torch."""

from itertools import pairwise

from mstar.mesh import HeadShare, share
from mstar.models.cosmos3.architecture import TIME_FEATURES, SoundConfig, TransformerConfig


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
    ports = (config.patch_features + 1) * hidden + (hidden + 1) * config.patch_features
    if config.sound_gen and config.sound_dim:
        ports += (2 * hidden + 1) * config.sound_dim + 2 * hidden
    if config.action_gen and config.action_dim:
        each = (2 * hidden + 1) * config.action_dim + hidden
        ports += config.num_embodiment_domains * each + hidden
    time_embedder = (TIME_FEATURES + 1) * hidden + (hidden + 1) * hidden  # always float32
    return (text + generation + embedding + ports) * itemsize + time_embedder * 4


def sound_decoder_bytes(config: SoundConfig, itemsize: int) -> int:
    """Its filters. Each stage has an upsampler, and three residual units of 7 taps and 1."""
    channels = [config.dec_dim * factor for factor in (1, *config.dec_c_mults)]
    stages = zip(pairwise(channels), config.dec_strides, strict=False)
    ends = 7 * (config.vocoder_input_dim * channels[-1] + channels[0] * config.dec_out_channels)
    return itemsize * (
        ends + sum(2 * stride * wide * narrow + 24 * narrow**2 for (narrow, wide), stride in stages)
    )
