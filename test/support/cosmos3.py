"""Tiny Cosmos3 checkpoints, and what the unmodified diffusers pipeline makes of them."""

import base64
import contextlib
import functools
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from test.support import recipes

RECIPES = {
    "plain": {},
    # The model's other branches, the multi-file layout, and heads x head size != hidden.
    "other": {
        "act": "relu2",
        "attention_bias": True,
        "extra_heads": True,
        "bf16": True,
        "max_shard_size": "500KB",
        "hidden": 100,
    },
    "eight_kv": {"heads": 16, "kv_heads": 8, "head_dim": 8, "vision_only": True},
    "distilled": {"distilled": True},
}
# 45 tokens, which no mesh here divides evenly but 3, on a latent grid that is odd both ways.
ODD_CLIP = {"size": "144x80", "num_frames": 9, "num_inference_steps": 3}


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="cosmos3-test-")


@functools.cache
def checkpoint(name="plain"):
    from mstar.models.cosmos3.tiny import build

    folder = Path(_scratch().name) / name
    build(folder, **RECIPES[name])
    return folder


def edited_checkpoint(folder, changes, name="plain"):
    """A copy in `folder`, with `changes` as {JSON file: {key: value}}."""
    shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
    for file, keys in changes.items():
        content = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
        (folder / file).write_text(json.dumps(content | keys))
    return folder


def tuned_checkpoint(folder):
    """A copy in `folder` with other weights."""
    from safetensors.torch import load_file, save_file

    (file,) = shutil.copytree(checkpoint(), folder).glob("transformer/*.safetensors")
    save_file({name: each * 0.9 for name, each in load_file(file).items()}, file)
    return folder


def deployment(folder, tp=1, sp=1, cfg=1, **fields):
    """Its collectives go through torch.distributed, as on GPUs, unless `shared_memory=True`.

    Its recipe is that of `reference`, unless `request_defaults` names one, or None for the default.
    """
    fields["request_defaults"] = {"recipe": "diffusers"} | fields.get("request_defaults", {})
    ranks = list(range(cfg * sp * tp))
    return {
        "model": "cosmos3",
        "checkpoint": str(folder),
        "device": "cpu",
        "shared_memory": False,
        "node_groups": [
            {"node_names": ["dit"], "ranks": ranks, "tp_size": tp, "sp_size": sp, "cfg_size": cfg},
            {"node_names": ["vae_encoder", "vae_decoder"], "ranks": [0]},
        ],
        **fields,
    }


@functools.cache
def pipeline(folder, dtype="float32"):
    import torch
    from diffusers import Cosmos3OmniPipeline

    pipe = Cosmos3OmniPipeline.from_pretrained(
        str(folder), dtype=getattr(torch, dtype), local_files_only=True
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


@contextlib.contextmanager
def sea_cache(folder):
    """Within it, the references of `folder` have diffusers' step cache."""
    from diffusers import SeaCacheConfig

    transformer = pipeline(folder, "float32").transformer
    transformer.enable_cache(SeaCacheConfig())
    try:
        yield
    finally:
        transformer.disable_cache()


def reference(
    folder, prompt, *, seed, size, num_frames=1, dtype="float32", scheduler=None, recipe=None, **arguments
):
    """diffusers' uint8 frames [T, H, W, 3]. `scheduler` has changes to the scheduler's config."""
    import torch

    pipe = pipeline(folder, dtype)
    width, height = map(int, size.split("x"))
    arguments |= {"prompt": prompt, "width": width, "height": height, "num_frames": num_frames}
    if recipe == "nvidia":
        pipe, arguments = recipes.as_nvidia_runs(pipe, arguments)
    saved, threads = pipe.scheduler, torch.get_num_threads()
    try:
        torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are far slower
        pipe.scheduler = type(saved).from_config({**saved.config, **(scheduler or {})})
        generator = torch.Generator("cpu").manual_seed(seed)
        video = pipe(generator=generator, **arguments)
    finally:
        pipe.scheduler = saved
        torch.set_num_threads(threads)
    return np.stack([np.asarray(frame) for frame in video.video])


def assert_same_pixels(ours, expected):
    """Within one grey level: a PSNR threshold would pass real bugs."""
    assert ours.shape == expected.shape
    assert expected.std() > 20, "a flat picture proves nothing"
    assert np.abs(ours.astype(int) - expected).max() <= 1


def frames_of(data):
    """The frames of an npy file or an image."""
    return (
        np.load(io.BytesIO(data)) if data[1:6] == b"NUMPY" else np.asarray(Image.open(io.BytesIO(data)))[None]
    )


def photo(width=101, height=75):
    """Smooth, and different in every corner."""
    coarse = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_uri(data, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


class Checker:
    """A guardrail that blocks the word "forbidden" and frames 48 wide, and blacks out a corner."""

    def check_text_safety(self, prompt):
        return "forbidden" not in prompt

    def check_video_safety(self, frames):
        assert frames.dtype == np.uint8 and frames.ndim == 4
        if frames.shape[2] == 48:
            return None
        frames = frames.copy()
        frames[:, :8, :8] = 0
        return frames
