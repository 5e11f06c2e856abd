"""Build a small Cosmos3 checkpoint with random weights: python -m mstar.models.cosmos3.tiny DIR

The layout and the geometry are the published ones (48 latent channels, a 16x and 4x VAE, 2x2 patches,
UniPC with Karras sigmas, a Qwen2 tokenizer). Only widths, depth, vocabulary and rope_theta are shrunk.
The weights are scaled so that a wrong head, shard, position or timestep changes the picture a lot,
while float rounding changes it by at most one grey level.
"""

import argparse
import collections
import hashlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from diffusers import (
    AutoencoderKLWan,
    Cosmos3AVAEAudioTokenizer,
    Cosmos3OmniPipeline,
    Cosmos3OmniTransformer,
    FlowMatchEulerDiscreteScheduler,
    UniPCMultistepScheduler,
)
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor
from transformers import Qwen2Tokenizer

from mstar.mesh import HeadShare
from mstar.models.cosmos3.architecture import TransformerConfig

LATENT_CHANNELS = 48
SOUND_CHANNELS = 8
ACTION_WIDTH = 64
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# The templates' words. Each gets one token, so that they do not drown out the user's text.
BOILERPLATE = (
    "system\nuser\nassistant\nYou are a helpful assistant who will generate images videos from give prompt\n"
    "The This image video is not of resolution seconds long and FPS"
)


def _option(default: object, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    heads: int = 8
    kv_heads: int = 4
    layers: int = 2
    head_dim: int = 16
    hidden: int = 128
    act: str = _option("silu", "silu or relu2")
    attention_bias: bool = _option(False, "catches a bias that is added once per TP rank")
    extra_heads: bool = _option(False, "sound and action weights that no request can use")
    vision_only: bool = _option(False, "no sound or action weights")
    distilled: bool = _option(False, "the scheduler and the index of a 4-step checkpoint")
    bf16: bool = _option(False, "store the transformer in bfloat16, as Nano does")
    max_shard_size: str = _option("10GB", "such as 1MB, for several files and an index")
    sharpness: float = _option(2.0, "the standard deviation of the attention logits")
    velocity: float = _option(0.5, "the size of the predicted velocity")
    published_rope: bool = _option(False, "Nano's rope_theta and rotary sections, for --head-dim 128")
    published_vae: bool = _option(False, "the published VAE's widths and depth, stored in bfloat16")
    device: str = _option("cpu", "where the weights are drawn: cuda is far quicker, and gives other values")

    def __post_init__(self) -> None:
        if min(self.heads, self.kv_heads, self.layers, self.hidden) < 1:
            raise ValueError("--heads, --kv-heads, --layers and --hidden must be positive")
        HeadShare.whole(self.heads, self.kv_heads)
        if self.head_dim < 6 or self.head_dim % 2:
            raise ValueError("--head-dim must be even and at least 6, for a rotary pair on each axis")
        if self.published_rope and self.head_dim != 128:
            raise ValueError("--published-rope needs --head-dim 128")
        if self.act not in ("silu", "relu2"):
            raise ValueError("--act must be silu or relu2")

    @property
    def is_omni(self) -> bool:
        return not (self.vision_only or self.extra_heads)


def build(folder: Path, **options: Any) -> None:
    """Write a checkpoint. `options` are the fields of `Recipe`."""
    recipe = Recipe(**options)
    tokenizer = _tokenizer()
    with torch.device(recipe.device):
        transformer = _transformer(recipe, vocab_size=math.ceil(len(tokenizer) / 64) * 64)
        vae = _vae(recipe)
        sound_tokenizer = _sound_tokenizer(recipe) if recipe.is_omni else None
    scheduler: Any = UniPCMultistepScheduler
    pipeline: Any = Cosmos3OmniPipeline(
        transformer=transformer,
        text_tokenizer=tokenizer,
        vae=vae,
        sound_tokenizer=sound_tokenizer,
        scheduler=scheduler(
            prediction_type="flow_prediction",
            use_flow_sigmas=True,
            use_karras_sigmas=True,
            sigma_min=0.147,
            sigma_max=200.0,
        ),
        enable_safety_checker=False,  # noise leaves a guardrail nothing to check
    )
    pipeline.save_pretrained(folder, max_shard_size=recipe.max_shard_size)
    if recipe.distilled:
        _make_distilled(folder)


def _make_distilled(folder: Path) -> None:
    """The weights stay as they are, since any weights can be held to the reference."""
    scheduler: Any = FlowMatchEulerDiscreteScheduler
    scheduler(stochastic_sampling=True).save_pretrained(folder / "scheduler")
    index = {
        "_class_name": "Cosmos3DistilledModularPipeline",
        "_blocks_class_name": "Cosmos3DistilledBlocks",
        "is_distilled": True,
        "distilled_sigmas": [1.0, 0.9375, 0.8333, 0.625],
        "enable_safety_checker": False,
    }
    (folder / "modular_model_index.json").write_text(json.dumps(index, indent=2))
    (folder / "model_index.json").unlink()


def _noise(recipe: Recipe, name: str, shape: Sequence[int]) -> Tensor:
    """Unit normal values that do not depend on the order in which tensors are made."""
    digest = hashlib.sha256(f"{recipe.seed}/{name}".encode()).digest()
    generator = torch.Generator(recipe.device).manual_seed(int.from_bytes(digest[:7], "big"))
    return torch.randn(shape, generator=generator, device=recipe.device)


def _tokenizer() -> Any:
    """Byte-level BPE: any string encodes, and different strings get different ids."""
    symbols = sorted(ByteLevel.alphabet())
    words = [list(word.replace(" ", "\u0120")) for word in re.findall(r" ?[A-Za-z]+", BOILERPLATE)]
    merges: list[Any] = []
    while pairs := collections.Counter(pair for word in words for pair in itertools.pairwise(word)):
        _, (left, right) = min((-count, pair) for pair, count in pairs.items())
        merges.append((left, right))
        symbols.append(left + right)
        for word in words:
            for at in range(len(word)):
                if word[at : at + 2] == [left, right]:
                    word[at : at + 2] = [left + right]
    vocab = {symbol: number for number, symbol in enumerate(dict.fromkeys(symbols + SPECIAL_TOKENS))}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=merges, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def _transformer(recipe: Recipe, vocab_size: int) -> Any:
    spatial = recipe.head_dim // 2 // 3
    # relu2 comes with the other way to norm text keys, so that two checkpoints cover every branch.
    relu2 = recipe.act == "relu2"
    extra = {
        "action_gen": True,
        "action_dim": ACTION_WIDTH if recipe.is_omni else 8,
        "num_embodiment_domains": 32 if recipe.is_omni else 2,
        "sound_gen": True,
        "sound_dim": SOUND_CHANNELS,
    }
    # The real theta makes positions invisible on a grid a few tokens wide.
    sections, theta = [recipe.head_dim // 2 - 2 * spatial, spatial, spatial], 100.0
    if recipe.published_rope:
        nano = TransformerConfig()
        sections, theta = list(nano.rotary_sections), nano.rope_theta
    model: Any = Cosmos3OmniTransformer(
        hidden_size=recipe.hidden,
        intermediate_size=3 * recipe.hidden,
        num_hidden_layers=recipe.layers,
        num_attention_heads=recipe.heads,
        num_key_value_heads=recipe.kv_heads,
        head_dim=recipe.head_dim,
        hidden_act=recipe.act,
        qk_norm_for_text=not relu2,
        use_und_k_norm_for_gen=relu2,
        attention_bias=recipe.attention_bias,
        vocab_size=vocab_size,
        rope_axes_dim=sections,
        rope_theta=theta,
        **({} if recipe.vision_only else extra),
    )
    for name, parameter in model.named_parameters():
        values = _noise(recipe, name, parameter.shape)
        if "norm" in name:  # never all ones, or a mixed-up norm would go unnoticed
            is_query = "norm_q" in name or "norm_added_q" in name
            values = (1 + 0.2 * values) * (recipe.sharpness if is_query else 1)
        elif name.startswith("action_proj") and ".fc." in name:  # a flat matrix for each domain
            values /= math.sqrt(model.action_dim if "proj_in" in name else recipe.hidden)
        elif parameter.ndim == 1 or name.startswith("action_proj"):
            values *= 0.1
        elif name != "embed_tokens.weight":
            values /= math.sqrt(parameter.shape[1])
            if name.endswith(("to_out.weight", "to_add_out.weight")):
                values *= 2.0  # softmax averaging shrinks the values; give attention its weight back
            elif name == "time_embedder.linear_1.weight":
                # Timesteps are scaled to 0..1, where only the highest frequencies vary. Boost those.
                values *= torch.where(torch.arange(256) % 128 < 16, 4.0, 0.25)
            elif name == "proj_out.weight":
                values *= recipe.velocity
        parameter.data = (values.bfloat16() if recipe.bf16 else values).cpu()
    return model


def _vae(recipe: Recipe) -> Any:
    mean = 0.2 * _noise(recipe, "mean", [LATENT_CHANNELS])
    std = 0.7 * (0.3 * _noise(recipe, "std", [LATENT_CHANNELS])).exp()
    encoder_width, decoder_width, blocks = (160, 256, 2) if recipe.published_vae else (8, 8, 1)
    vae: Any = AutoencoderKLWan(
        base_dim=encoder_width,
        decoder_base_dim=decoder_width,
        z_dim=LATENT_CHANNELS,
        num_res_blocks=blocks,
        is_residual=True,
        patch_size=2,
        in_channels=12,
        out_channels=12,
        scale_factor_spatial=16,
        scale_factor_temporal=4,
        latents_mean=[round(value, 4) for value in mean.tolist()],
        latents_std=[round(value, 4) for value in std.tolist()],
    )
    for name, parameter in vae.named_parameters():
        values = _noise(recipe, f"vae.{name}", parameter.shape)
        if name.endswith("gamma"):
            values = 1 + 0.1 * values
        elif name.endswith("bias"):
            values *= 0.02
        else:
            values /= math.sqrt(parameter[0].numel())
            if values.ndim == 5 and values.shape[2] == 3:
                # Frame 0 sees only the last tap of a causal convolution; give images a video's contrast.
                values *= torch.tensor([0.4, 0.4, 1.6]).view(3, 1, 1)
            if name.endswith("conv2.weight"):
                values *= 0.5
            elif name == "decoder.conv_out.weight":
                values -= values.mean(dim=(1, 2, 3, 4), keepdim=True)  # centre on mid grey
                values *= 0.55  # it follows an RMS norm, so this alone sets the contrast
        parameter.data = (values.bfloat16() if recipe.published_vae else values).cpu()
    return vae


def _sound_tokenizer(recipe: Recipe) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch's older weight norm
        build: Any = Cosmos3AVAEAudioTokenizer
        tokenizer = build(vocoder_input_dim=SOUND_CHANNELS, dec_dim=4, encoder_enabled=False)
    for name, parameter in tokenizer.named_parameters():
        values = _noise(recipe, f"sound.{name}", parameter.shape)
        if name.endswith(
            "weight_g"
        ):  # a filter's length. Where it adds up, it is short, or the wave would clip
            values = (0.3 if "res_unit" in name or "decoder.conv2" in name else 1) * (1 + 0.1 * values)
        elif not name.endswith("weight_v"):
            values *= 0.02
        parameter.data = values.cpu()
    return tokenizer


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for option in fields(Recipe):
        kind: dict[str, Any] = {"action": "store_true"} if option.type is bool else {"type": option.type}
        parser.add_argument(
            f"--{option.name.replace('_', '-')}", default=option.default, **kind, **option.metadata
        )
    options = vars(parser.parse_args(arguments))
    folder: Path = options.pop("folder")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} exists and is not an empty folder")
    try:
        build(folder, **options)
    except ValueError as error:
        parser.error(str(error))
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"wrote {folder} ({size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
