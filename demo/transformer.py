"""Training Cosmos3's transformer, very small, by flow matching on the VAE's latents."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Cosmos3OmniTransformer
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from demo.clips import WORDS, draw
from demo.fitting import fit
from demo.vae import CHANNELS
from mstar.models.cosmos3.architecture import TransformerConfig
from mstar.models.cosmos3.segments import angles, text_angles

END, START = "<|im_end|>", "<|vision_start|>"
VOCABULARY = {word: number for number, word in enumerate((*WORDS, END, START))}
BATCH, CLIPS_OF_EACH_KIND = 48, 6144
SHIFT = 2.0  # of the noise levels, towards those at which colour and direction are settled
LONGEST = 5  # tokens of a prompt


def make_tokenizer() -> Any:
    """It drops every word that the model does not know, so any sentence around those will do."""
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token=END))
    tokenizer.normalizer = normalizers.Lowercase()
    known = Regex(rf"\b({'|'.join(WORDS)})(?=(s|wards?)?\b)")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(known, "removed", invert=True)
    tokenizer.add_special_tokens([END, START])
    template = "{{ messages[-1].content }}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=template)


def train_transformer(vae: Any, steps: int) -> Any:
    model: Any = Cosmos3OmniTransformer(
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        vocab_size=16,
        latent_channel=CHANNELS,
        patch_latent_dim=4 * CHANNELS,
        rope_axes_dim=[6, 5, 5],
        rope_theta=1000.0,
        timestep_scale=0.01,
        enable_fps_modulation=False,
        unified_3d_mrope_temporal_modality_margin=0,
    )
    config = TransformerConfig.model_validate(dict(model.config))
    positions = torch.cartesian_prod(*(torch.arange(float(size)) for size in (5, 2, 2)))
    video_angles = torch.stack([angles(config, positions, length) for length in range(LONGEST + 1)])
    inside, anywhere = (encoded_clips(vae, stays_inside=each) for each in (True, False))
    latents, words = (torch.cat(pair) for pair in zip(inside, anywhere, strict=True))
    predict = torch.compile(velocity_of)

    def next_loss() -> Tensor:
        has_picture = torch.rand(BATCH) < 0.4
        chosen = torch.randint(CLIPS_OF_EACH_KIND, (BATCH,)) + CLIPS_OF_EACH_KIND * has_picture
        clean, (ids, lengths) = latents[chosen], prompts_of(words[chosen])
        frames = torch.where(torch.rand(BATCH) < 0.75, 5, torch.randint(1, 5, (BATCH,)))
        is_there = positions[:, 0] < frames[:, None]
        is_noisy = (~has_picture[:, None] | (positions[:, 0] > 0))[..., None]
        level, noise = torch.rand(BATCH, 1, 1), torch.randn_like(clean)
        sigma = SHIFT * level / (1 + (SHIFT - 1) * level)
        keys = torch.cat([torch.arange(LONGEST) < lengths[:, None], is_there], 1)
        rotations = text_angles(config, LONGEST), video_angles[lengths]
        got = predict(model, ids, clean.lerp(noise, sigma * is_noisy), sigma, is_noisy, keys, *rotations)
        # Near the end a velocity is nearly all noise, whose error hardly shows in the result.
        return ((got - (noise - clean)).square() * is_noisy * is_there[..., None] * sigma).mean()

    fit(model, next_loss, steps, rate=3e-3)
    return model


@torch.no_grad()
def encoded_clips(vae: Any, *, stays_inside: bool) -> tuple[Tensor, Tensor]:
    """Return each clip's tokens, as [clips, 20, features], and its words."""
    mean, std = (torch.tensor(vae.config[f"latents_{each}"]).view(-1, 1, 1, 1) for each in ("mean", "std"))
    tokens, words = [], []
    for _ in range(CLIPS_OF_EACH_KIND // 16):
        clips = draw(16, stays_inside=stays_inside)
        latents = (vae.encode(clips.frames).latent_dist.mode() - mean) / std
        tokens.append(latents.unfold(3, 2, 2).unfold(4, 2, 2).movedim(1, -1).flatten(4).flatten(1, 3))
        words.append(clips.words)
    return torch.cat(tokens), torch.cat(words)


def prompts_of(words: Tensor) -> tuple[Tensor, Tensor]:
    """Return token ids and their counts. Words come in any order, and some or all may be left out."""
    rows = []
    for row in words:
        kept = row[torch.randperm(3)][torch.rand(3) < (0.9 if torch.rand(()) < 0.9 else 0)]
        rows.append(torch.cat([kept, torch.tensor([VOCABULARY[END], VOCABULARY[START]])]))
    ids = torch.stack([F.pad(row, (0, LONGEST - len(row))) for row in rows])
    return ids, torch.tensor([len(row) for row in rows])


def velocity_of(
    model: Any,
    ids: Tensor,
    sample: Tensor,
    sigma: Tensor,
    is_noisy: Tensor,
    keys: Tensor,
    of_text: Tensor,
    of_video: Tensor,
) -> Tensor:
    """Run the model on a batch, where its own `forward` takes one clip. `keys` says which are no padding."""

    def heads(projection: Any, x: Tensor, norm: Any = None, turn: Tensor | None = None) -> Tensor:
        x = projection(x).unflatten(-1, (-1, model.config.head_dim))
        if turn is not None:
            (first, second), turn = norm(x).chunk(2, -1), turn[..., None, :]
            x = torch.cat(
                [first * turn.cos() - second * turn.sin(), second * turn.cos() + first * turn.sin()], -1
            )
        return x.transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scores = (q @ k.mT * q.size(-1) ** -0.5).masked_fill(~mask, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    time = model.time_embedder(model.time_proj(1000 * model.config.timestep_scale * sigma.flatten()))
    with torch.autocast("cpu"):
        text, x = model.embed_tokens(ids), model.proj_in(sample) + is_noisy * time[:, None]
        for layer in model.layers:
            on, words, tokens = layer.self_attn, layer.input_layernorm(text), layer.input_layernorm_moe_gen(x)
            q, k = heads(on.to_q, words, on.norm_q, of_text), heads(on.to_k, words, on.norm_k, of_text)
            v = heads(on.to_v, words)
            text = text + on.to_out(attend(q, k, v, torch.ones(LONGEST, LONGEST, dtype=torch.bool).tril()))
            text = text + layer.mlp(layer.post_attention_layernorm(text))
            q = heads(on.add_q_proj, tokens, on.norm_added_q, of_video)
            k = torch.cat([k, heads(on.add_k_proj, tokens, on.norm_added_k, of_video)], 2)
            v = torch.cat([v, heads(on.add_v_proj, tokens)], 2)
            x = x + on.to_add_out(attend(q, k, v, keys[:, None, None]))
            x = x + layer.mlp_moe_gen(layer.post_attention_layernorm_moe_gen(x))
    return model.proj_out(model.norm_moe_gen(x))
