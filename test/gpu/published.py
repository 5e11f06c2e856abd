"""`make test-published CHECKPOINT=...`: mstar against diffusers on real weights, for pixels, time and memory.

mstar takes all visible GPUs, and diffusers the first. Neither runs a guardrail. The report has no path.
"""

import argparse
import inspect
import io
import math
import platform
import sys
import time
from pathlib import Path

import diffusers
import numpy as np
import torch

import mstar
from mstar.checkpoint.locate import locate
from mstar.media.writing import write_media
from mstar.models.registry import family_of

PROMPT, SEED = "A robot arm pours water from a jug into a glass on a wooden table.", 1
# bfloat16's rounding grows with every step, so only a short run tells a fault from it.
FEW_STEPS, LEAST_DB = 2, 25


def run_mstar(options, fields):
    is_cosmos3 = family_of(Path(locate(options.checkpoint, ["*.json"]).folder)) == "cosmos3"
    flags = [f"--set={each}" for each in ["model_kwargs.enable_guardrail=false"] * is_cosmos3 + options.set]
    fields |= {"recipe": "diffusers"} if is_cosmos3 else {}
    with mstar.launch(options.checkpoint, *flags, folder=options.out / "server", timeout=7200) as client:
        runs = []
        for steps in FEW_STEPS, options.steps:
            began = time.perf_counter()
            file = client.generate_video(
                PROMPT, seed=SEED, num_inference_steps=steps, output_format="npy", **fields
            )
            runs.append((time.perf_counter() - began, np.load(io.BytesIO(file)), file.metadata["settings"]))
        return (
            runs,
            [rank["peak_memory_bytes"] for rank in client.status()["ranks"]],
            file.metadata["checkpoint"],
        )


def load_diffusers(checkpoint, device):
    from huggingface_hub import snapshot_download

    name, _, revision = checkpoint.partition("@")
    folder = name if Path(name).is_dir() else snapshot_download(name, revision=revision or None)
    unchecked = (
        {"enable_safety_checker": False} if "Cosmos3" in Path(folder, "model_index.json").read_text() else {}
    )
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **unchecked)
    parts = [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]
    size = sum(weight.nbytes for part in parts for weight in part.parameters())
    if device == "cpu" or size < 0.7 * torch.cuda.mem_get_info()[0]:
        return pipeline.to(device), "on one device"
    pipeline.enable_sequential_cpu_offload()
    return pipeline, "on one device, with sequential offloading"


def run_diffusers(pipeline, settings):
    width, height = map(int, settings["size"].split("x"))
    taken = inspect.signature(pipeline.__call__).parameters
    arguments = {name: value for name, value in settings.items() if name in taken}
    generator, began = torch.Generator().manual_seed(SEED), time.perf_counter()
    made = pipeline(**arguments, width=width, height=height, generator=generator, output_type="pil")
    pictures = made.video if hasattr(made, "video") else made.frames[0]
    return time.perf_counter() - began, np.stack([np.asarray(each) for each in pictures])


def decibels(ours, theirs):
    error = np.mean([np.square(a.astype(np.float32) - b).mean() for a, b in zip(ours, theirs, strict=True)])
    return 10 * math.log10(255**2 / error) if error else math.inf


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="make test-published", description=__doc__)
    parser.add_argument("checkpoint", help="a hub id or a folder, of a model that makes video")
    parser.add_argument("--size", help="by default the model's, as for the next three")
    parser.add_argument("--frames", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--image", type=Path, help="for a model that starts from a picture")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="for mstar's deployment"
    )
    parser.add_argument("--out", type=Path, default=Path("published-report"))
    options, device = parser.parse_args(arguments), "cuda" if torch.cuda.is_available() else "cpu"
    runs, peaks, checkpoint = run_mstar(
        options, {"size": options.size, "num_frames": options.frames, "image": options.image}
    )
    pipeline, how = load_diffusers(options.checkpoint, device)
    picture = {"image": diffusers.utils.load_image(str(options.image))} if options.image else {}
    devices = f"{len(peaks)} x {torch.cuda.get_device_name() if device == 'cuda' else platform.machine()}"
    lines = [
        f"# {checkpoint['name']} ({checkpoint['digest']}) on {devices}",
        f"\nmstar {mstar.__version__}, torch {torch.__version__}, diffusers {diffusers.__version__} {how}.",
        f"The first run includes planning the kernels. Settings: `{runs[-1][2]}`\n",
        "| steps | mstar | diffusers | PSNR between them |\n|---|---|---|---|",
    ]
    agreements = []
    for seconds, ours, settings in runs:
        their_seconds, theirs = run_diffusers(pipeline, settings | picture)
        agreements.append(decibels(ours, theirs))
        steps = settings["num_inference_steps"]
        lines.append(f"| {steps} | {seconds:.1f} s | {their_seconds:.1f} s | {agreements[-1]:.1f} dB |")
    for name, frames in {"mstar": ours, "diffusers": theirs}.items():
        write_media(options.out / f"{name}.mp4", frames, "mp4", settings["fps"], 100)
    theirs = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if device == "cuda" else "not measured"
    ranks = ", ".join(f"{each / 1e9:.1f} GB" for each in peaks)
    verdict = "Passed" if agreements[0] > LEAST_DB else "Failed"
    lines.append(f"\nPeak memory of mstar's ranks: {ranks}. Of diffusers: {theirs}.")
    lines.append(f"\n**{verdict}:** {FEW_STEPS} steps must agree to {LEAST_DB} dB.")
    (options.out / "report.md").write_text("\n".join(lines) + "\n")
    print(*lines, f"\nPlease send us {options.out / 'report.md'}. Both videos are beside it.", sep="\n")
    return int(agreements[0] <= LEAST_DB)


if __name__ == "__main__":
    sys.exit(main())
