"""One rank against the unmodified diffusers pipeline, at Nano's layer shapes. Times are only recorded."""

import base64
import gc
import time
from functools import partial

import numpy as np
import torch
from diffusers import Cosmos3OmniPipeline

from test.support import cosmos3
from test.support.server import Server

PROMPT, SEED = "A robot arm pours water into a glass.", 1
CLIPS = {
    "cuda": {"width": 832, "height": 480, "num_frames": 33},
    "cpu": {"width": 96, "height": 64, "num_frames": 5},
}
# With two layers, a request is mostly decoding and delivery. The gap between two requests is steps alone.
STEPS = {"cuda": (10, 70), "cpu": (2, 3)}
ROUNDS = {"cuda": 2, "cpu": 1}
TOLERANCE = 2  # times the distance of diffusers in bfloat16 from diffusers in float32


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


def best_seconds(contenders, clips, rounds):
    """For each contender, its best time for each clip. They take turns, so that a drift touches both."""
    times = [[[run(clip)[0] for run in contenders.values()] for clip in clips] for _ in range(rounds)]
    return dict(zip(contenders, np.min(times, 0).T.tolist(), strict=True))


def test_a_video_against_diffusers(nano_shaped, device, flags, wait_until_alone, tmp_path, record_property):
    few, many = STEPS[device]
    short, long = (CLIPS[device] | {"num_inference_steps": steps} for steps in (few, many))
    record_property("request", "{width}x{height}, {num_frames} frames".format(**short))
    with Server(cosmos3.deployment(nano_shaped, dtype="bfloat16"), tmp_path, *flags, healthy=False) as server:
        _, exact = from_diffusers(load(nano_shaped, device, torch.float32), short)
        gc.collect()  # the other stages need the float32 pipeline's memory
        if device != "cpu":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        pipeline = load(nano_shaped, device, torch.bfloat16)
        record_property("model", size_of(pipeline))
        server.wait_healthy()
        contenders = {"mstar": partial(from_mstar, server), "diffusers": partial(from_diffusers, pipeline)}
        errors = {}
        for name, run in contenders.items():  # not timed: the first run of a shape plans its kernels
            errors[name] = distance(run(short)[1], exact)
            record_property(f"{name}: mean distance from float32 (grey levels)", errors[name])
        if device != "cpu":
            ours, theirs = server.status()["ranks"][0]["peak_memory_bytes"], torch.cuda.max_memory_allocated()
            record_property("peak of mstar, and of diffusers (GB)", [ours / 1e9, theirs / 1e9])
        record_property("upside down: the same", upside_down := distance(exact[:, ::-1], exact))
        wait_until_alone()
        seconds = best_seconds(contenders, [short, long], ROUNDS[device])

    step_s = {name: (longer - shorter) / (many - few) for name, (shorter, longer) in seconds.items()}
    for name in contenders:
        record_property(f"{name}: a request of {few} steps (s)", seconds[name][0])
        record_property(f"{name}: a step (ms)", 1000 * step_s[name])
    record_property("diffusers over mstar: a step", step_s["diffusers"] / step_s["mstar"])
    record_property(
        "diffusers over mstar: a request, with mstar's HTTP", seconds["diffusers"][0] / seconds["mstar"][0]
    )
    allowed = TOLERANCE * errors["diffusers"]
    assert errors["mstar"] < allowed
    assert upside_down > allowed, "so loose a bound would pass a video upside down"
