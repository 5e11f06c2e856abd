"""Tiny random checkpoints in the layouts of published pipelines, and what diffusers makes of them.

`python -m test.support.pipelines NAME FOLDER` writes one.
"""

import functools
import inspect
import json
import shutil
import string
import sys
import tempfile
from pathlib import Path

import numpy as np

TEXT_WIDTH = 24
# What tells the variants of Wan apart. Five heads divide by no mesh.
WANS = {
    "wan": {},
    "wan_image": {"given": 20, "clip": True},
    "wan_first_and_last": {"given": 20, "clip": True, "pictures": 2},
    "wan_experts": {"boundary": 0.875},
    "wan_experts_image": {"boundary": 0.9, "given": 20},
    "wan_5b": {"dense": True},
}


def lively(module):
    """With the usual initial weights a tiny model is nearly linear, and a wrong head would not show."""
    for name, weight in module.named_parameters():
        if weight.ndim > 1 and name.endswith("weight"):
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        elif ("norm" in name and name.endswith("weight")) or name.endswith("pos_embed"):
            weight.data.uniform_(0.5, 1.5)
    return module


def t5(kind):
    import transformers

    words = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.printable.strip()]
    tokenizer = transformers.T5Tokenizer(vocab=[(word, -1.0) for word in words], extra_ids=0)
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 6, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(words), feed_forward_proj="gated-gelu", **sizes
    )
    return tokenizer, getattr(transformers, f"{kind}EncoderModel")(config)


def byte_words():
    from tokenizers.pre_tokenizers import ByteLevel

    return sorted(ByteLevel.alphabet())


def tower(width):
    return {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def clip_text():
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    words = ["<|startoftext|>", "<|endoftext|>", *(x + end for end in ("", "</w>") for x in byte_words())]
    tokenizer = CLIPTokenizer(
        vocab={word: at for at, word in enumerate(words)}, merges=[], model_max_length=77
    )
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return tokenizer, CLIPTextModel(CLIPTextConfig(vocab_size=len(words), **ids, **tower(TEXT_WIDTH)))


def clip_processor():
    from transformers import CLIPImageProcessor

    return CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})


def picture_vae(channels, **config):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(
        block_out_channels=[8] * 4, norm_num_groups=2, latent_channels=channels, **blocks, **config
    )
    return lively(vae)


def wan(given=0, clip=False, pictures=1, boundary=None, dense=False, **sizes):
    import diffusers
    from transformers import CLIPVisionConfig, CLIPVisionModel

    vae = {"base_dim": 4, "num_res_blocks": 1}
    if dense:
        vae |= {
            "z_dim": 48,
            "decoder_base_dim": 4,
            "is_residual": True,
            "patch_size": 2,
            "scale_factor_spatial": 16,
        }
        vae |= {"in_channels": 12, "out_channels": 12, "latents_mean": [0.2] * 48, "latents_std": [0.8] * 48}
    latents = vae.get("z_dim", 16)
    config = {
        "num_attention_heads": 5,
        "attention_head_dim": 16,
        "ffn_dim": 50,
        "num_layers": 2,
        "freq_dim": 16,
    }
    config |= {"text_dim": TEXT_WIDTH, "in_channels": latents + given, "out_channels": latents} | sizes
    parts = dict(zip(("tokenizer", "text_encoder"), t5("UMT5"), strict=True))
    if clip:
        config |= {
            "image_dim": 12,
            "added_kv_proj_dim": 80,
            "pos_embed_seq_len": 10 if pictures == 2 else None,
        }
        parts["image_encoder"] = lively(
            CLIPVisionModel(CLIPVisionConfig(image_size=28, patch_size=14, **tower(12)))
        )
        parts["image_processor"] = clip_processor()
    for name in ("transformer", "transformer_2")[: 1 + bool(boundary)]:
        parts[name] = lively(diffusers.WanTransformer3DModel(**config))
    return (diffusers.WanImageToVideoPipeline if given else diffusers.WanPipeline)(
        vae=diffusers.AutoencoderKLWan(**vae),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        boundary_ratio=boundary,
        expand_timesteps=dense,
        **parts,
    )


def flux(**sizes):
    import diffusers

    config = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 4, "attention_head_dim": 12}
    config |= {
        "joint_attention_dim": TEXT_WIDTH,
        "pooled_projection_dim": TEXT_WIDTH,
        "axes_dims_rope": [4, 4, 4],
    }
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=picture_vae(16, shift_factor=0.1, scaling_factor=0.4),
        transformer=lively(diffusers.FluxTransformer2DModel(guidance_embeds=True, **config | sizes)),
        **dict(zip(("tokenizer", "text_encoder"), clip_text(), strict=True)),
        **dict(zip(("tokenizer_2", "text_encoder_2"), t5("T5"), strict=True)),
    )


def qwen_image():
    import diffusers
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Qwen2Tokenizer

    words = ["<|endoftext|>", *byte_words()]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    text = {"vocab_size": len(words), "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0}
    vision = {
        "depth": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_heads": 1,
        "out_hidden_size": TEXT_WIDTH,
    }
    config = Qwen2_5_VLConfig(
        text_config=tower(TEXT_WIDTH) | text | {"rope_parameters": rope}, vision_config=vision
    )
    sizes = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 12, "axes_dims_rope": [4, 4, 4]}
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1),
        text_encoder=lively(Qwen2_5_VLForConditionalGeneration(config)),
        tokenizer=Qwen2Tokenizer(vocab={word: at for at, word in enumerate(words)}, merges=[]),
        transformer=lively(diffusers.QwenImageTransformer2DModel(joint_attention_dim=TEXT_WIDTH, **sizes)),
    )


def small_unet(kind, plain="Block2D", **config):
    blocks = {
        "down_block_types": ["DownBlock2D", plain.format("Down")],
        "up_block_types": [plain.format("Up"), "UpBlock2D"],
    }
    return lively(
        kind(
            block_out_channels=[8, 8],
            layers_per_block=1,
            norm_num_groups=2,
            sample_size=8,
            **blocks,
            **config,
        )
    )


def stable_diffusion(kind="StableDiffusionPipeline", blocks_all=False):
    """Its scheduler draws noise at every step. With `blocks_all` it has a safety checker that does."""
    import diffusers
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
    from transformers import CLIPConfig

    checker = None
    if blocks_all:
        vision = tower(12) | {"image_size": 28, "patch_size": 14}
        checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=vision, projection_dim=8))
        checker.concept_embeds_weights.data.fill_(-2)  # the threshold of a cosine
    unet = {"cross_attention_dim": TEXT_WIDTH, "attention_head_dim": 2}
    return getattr(diffusers, kind)(
        vae=picture_vae(4),
        unet=small_unet(diffusers.UNet2DConditionModel, "CrossAttn{}Block2D", **unet),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        safety_checker=checker,
        feature_extractor=clip_processor() if checker else None,
        requires_safety_checker=blocks_all,
        **dict(zip(("tokenizer", "text_encoder"), clip_text(), strict=True)),
    )


def flux_kontext():
    import diffusers

    return diffusers.FluxKontextPipeline(**flux().components)


def hunyuan_image():
    """Its guiders count the steps and keep a momentum."""
    import diffusers

    qwen, (tokenizer, encoder) = qwen_image(), t5("T5")
    sizes = {"num_attention_heads": 4, "attention_head_dim": 8, "rope_axes_dim": (4, 4), "patch_size": (1, 1)}
    sizes |= dict.fromkeys(("num_layers", "num_single_layers", "num_refiner_layers"), 1)
    sizes |= dict.fromkeys(("text_embed_dim", "text_embed_2_dim"), TEXT_WIDTH)
    return diffusers.HunyuanImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKLHunyuanImage(3, 3, 4, (32,) * 4, 1, 8, 128, scaling_factor=0.5),
        *(qwen.text_encoder, qwen.tokenizer, encoder, tokenizer),
        lively(diffusers.HunyuanImageTransformer2DModel(4, 4, **sizes)),
        *(diffusers.AdaptiveProjectedMixGuidance(adaptive_projected_guidance_start_step=1) for _ in range(2)),
    )


def latte():
    """It calls its number of frames `video_length`."""
    import diffusers

    sizes = {"num_attention_heads": 3, "attention_head_dim": 8, "cross_attention_dim": 24, "num_layers": 1}
    sizes |= {"sample_size": 4, "patch_size": 2, "in_channels": 4, "out_channels": 8, "video_length": 9}
    transformer = diffusers.LatteTransformer3DModel(
        caption_channels=TEXT_WIDTH, norm_type="ada_norm_single", num_embeds_ada_norm=1000, **sizes
    )
    return diffusers.LattePipeline(*t5("T5"), picture_vae(4), transformer, diffusers.DDIMScheduler())


def ddpm():
    import diffusers

    return diffusers.DDPMPipeline(small_unet(diffusers.UNet2DModel, "{}Block2D"), diffusers.DDPMScheduler())


MAKERS = {
    **{name: functools.partial(wan, **variant) for name, variant in WANS.items()},
    "flux": flux,
    "qwen_image": qwen_image,
    "stable_diffusion": stable_diffusion,
    "stable_diffusion_checked": functools.partial(stable_diffusion, blocks_all=True),
    "stable_diffusion_from_image": functools.partial(stable_diffusion, "StableDiffusionImg2ImgPipeline"),
    "ddpm": ddpm,
    "flux_kontext": flux_kontext,
    "hunyuan_image": hunyuan_image,
    "latte": latte,
}


def write(name, folder, **sizes):
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        MAKERS[name](**sizes).save_pretrained(folder)
    return folder


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="pipelines-test-")


@functools.cache
def checkpoint(name):
    return write(name, Path(_scratch().name) / name)


def edited(name, folder, changes):
    """A copy in `folder`, with `changes` as {JSON file: {key: value}}."""
    shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
    for file, keys in changes.items():
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | keys))
    return folder


def deployment(folder, model="diffusers", tp=1, sp=1, cfg=1, **fields):
    ranks = list(range(tp * sp * cfg))
    mesh = {"ranks": ranks, "tp_size": tp, "sp_size": sp, "cfg_size": cfg}
    groups = [{"node_names": ["pipeline"], **mesh}]
    if model == "wan":
        groups = [
            {"node_names": ["dit"], **mesh},
            {"node_names": ["vae_decoder"], "ranks": ranks, "sp_size": len(ranks)},
            {"node_names": ["text_encoder", "vae_encoder"], "ranks": [0]},
        ]
    return {"model": model, "checkpoint": str(folder), "device": "cpu", "node_groups": groups, **fields}


@functools.cache
def stock(folder, kind="DiffusionPipeline"):
    import diffusers

    pipe = getattr(diffusers, kind).from_pretrained(str(folder), local_files_only=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def reference(pipe, prompt=None, *, seed, size=None, **arguments):
    """The unmodified pipeline's uint8 frames [T, H, W, 3]."""
    import torch

    if size:
        arguments["width"], arguments["height"] = map(int, size.split("x"))
    if "prompt" in inspect.signature(pipe.__call__).parameters:
        arguments["prompt"] = prompt
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are far slower
        made = pipe(generator=torch.Generator().manual_seed(seed), output_type="pil", **arguments)[0][0]
    finally:
        torch.set_num_threads(threads)
    return np.stack([np.asarray(frame) for frame in (made if isinstance(made, list) else [made])])


if __name__ == "__main__":
    write(*sys.argv[1:])
