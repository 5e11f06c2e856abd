"""How many bytes of weights a rank holds, worked out without loading any."""

import math
from pathlib import Path

from safetensors import safe_open

from mstar.mesh import HeadShare, share
from mstar.models.cosmos3.architecture import TIME_FEATURES, TransformerConfig

VAE_HALVES = {"vae_encoder": ("encoder", "quant_conv"), "vae_decoder": ("post_quant_conv", "decoder")}


def transformer_bytes(config: TransformerConfig, tp_size: int, tp_rank: int, width: int) -> int:
    """The matrices of a TP rank, at `width` bytes each. Norms and biases are too small to count."""
    heads = HeadShare.whole(config.num_attention_heads, config.num_key_value_heads).part(tp_size, tp_rank)
    columns = len(share(range(config.intermediate_size), tp_size, tp_rank))
    kv = 2 * len(heads.kv) * config.head_dim
    layer = (
        kv + 2 * len(heads.queries) * config.head_dim + (3 if config.hidden_act == "silu" else 2) * columns
    )
    layers = (2 * config.num_hidden_layers - 1) * layer + kv  # the last text layer gives only K and V
    rows = layers + len(share(range(config.vocab_size), tp_size, tp_rank)) + 2 * config.patch_features
    return config.hidden_size * (rows * width + (TIME_FEATURES + config.hidden_size) * 4)


def vae_bytes(folder: Path, node: str, width: int) -> int | None:
    """One half of the VAE. None until its weights are here."""
    count = 0
    for path in (folder / "vae").glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            keys = [key for key in file.keys() if key.partition(".")[0] in VAE_HALVES[node]]  # noqa: SIM118
            count += sum(math.prod(file.get_slice(key).get_shape()) for key in keys)
    return count * width or None
