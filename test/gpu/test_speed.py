"""One rank against the unmodified diffusers pipeline, at Nano's layer shapes. The ratio is only recorded."""

import base64
import statistics
import time

import numpy as np
import pytest
import torch
from diffusers import Cosmos3OmniPipeline

from test.support import cosmos3
from test.support.server import Server

PROMPT, SEED = "A robot arm pours water into a glass.", 1
CLIP = {"width": 832, "height": 480, "num_frames": 33, "num_inference_steps": 10}
SMALL_CLIP = {"width": 96, "height": 64, "num_frames": 5, "num_inference_steps": 2}
ROUNDS = 3


def load(folder, device, dtype):
    pipeline = Cosmos3OmniPipeline.from_pretrained(str(folder), dtype=dtype, local_files_only=True)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def from_diffusers(pipeline, clip):
    """The seconds and the frames. Its pictures are on the host, so the device has finished."""
    began = time.perf_counter()
    pictures = pipeline(PROMPT, generator=torch.Generator("cpu").manual_seed(SEED), **clip).video
    return time.perf_counter() - began, np.stack([np.asarray(picture) for picture in pictures])


def from_mstar(server, clip):
    body = {"prompt": PROMPT, "seed": SEED, "output_format": "npy", **clip}
    began = time.perf_counter()
    reply = server.http.post("/v1/videos/generations", json=body)
    seconds = time.perf_counter() - began
    assert reply.status_code == 200, f"{reply.text}\n{server.log}"
    return seconds, cosmos3.frames_of(base64.b64decode(reply.json()["data"][0]["b64_json"]))


def distance(frames, exact):
    assert frames.shape == exact.shape
    return float(np.abs(frames.astype(np.int16) - exact).mean())


def size_of(pipeline):
    config = pipeline.transformer.config
    transformer, vae = (part.num_parameters() / 1e6 for part in (pipeline.transformer, pipeline.vae))
    return (
        f"{config.num_hidden_layers} layers, {config.hidden_size} wide, in bfloat16: "
        f"{transformer:.1f}M parameters and a VAE of {vae:.1f}M"
    )


@pytest.mark.timeout(480)  # it waits for the other stages
def test_a_video_against_diffusers(nano_shaped, device, flags, wait_until_alone, tmp_path, record_property):
    clip = SMALL_CLIP if device == "cpu" else CLIP
    with Server(cosmos3.deployment(nano_shaped, dtype="bfloat16"), tmp_path, *flags, healthy=False) as server:
        _, exact = from_diffusers(load(nano_shaped, device, torch.float32), clip)
        torch.cuda.empty_cache()
        pipeline = load(nano_shaped, device, torch.bfloat16)
        record_property("model", size_of(pipeline))
        record_property(
            "request", "{width}x{height}, {num_frames} frames, {num_inference_steps} steps".format(**clip)
        )
        server.wait_healthy()
        contenders = {
            "mstar": lambda: from_mstar(server, clip),
            "diffusers": lambda: from_diffusers(pipeline, clip),
        }
        for run in contenders.values():  # the first run of a shape plans its kernels
            run()
        wait_until_alone()
        rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]

    medians, errors = {}, {}
    for name in contenders:
        seconds, videos = zip(*(each[name] for each in rounds), strict=True)
        medians[name], errors[name] = (
            statistics.median(seconds),
            max(distance(each, exact) for each in videos),
        )
        record_property(f"{name}: seconds", ", ".join(f"{each:.3f}" for each in seconds))
        record_property(f"{name}: mean distance from float32 (grey levels)", errors[name])
    record_property(
        "diffusers' median time over mstar's, HTTP included", medians["diffusers"] / medians["mstar"]
    )
    allowed = 2 * errors["diffusers"]
    assert errors["mstar"] < allowed
    assert distance(exact[:, ::-1], exact) > 2 * allowed, "so loose a bound would pass a video upside down"
