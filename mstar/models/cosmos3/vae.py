"""The nodes `vae_encoder` and `vae_decoder`, on diffusers' Wan VAE.

The VAE is not sharded. In a TP x SP entry, the first rank loads and runs it and the others do nothing.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan, unpatchify
from PIL import Image
from torch import Tensor

from mstar.layers.convolution import best_conv3d, lacks_conv3d
from mstar.layers.weights import Weights
from mstar.models.checkpoint import read_json
from mstar.models.cosmos3.architecture import FRAMES_PER_LATENT, WEIGHTS_STEM, Architecture, read_vae
from mstar.models.cosmos3.decoding import StripDecoder
from mstar.models.cosmos3.guardrail.checks import Guardrail
from mstar.models.cosmos3.guardrail.verdict import Verdict
from mstar.models.cosmos3.media import Frames, write_media
from mstar.models.cosmos3.options import Options
from mstar.models.cosmos3.picture import covering_size, open_picture
from mstar.models.cosmos3.strips import Strip
from mstar.models.node import Node, NodeContext, RequestState, step
from mstar.protocol.values import ResultFile

log = logging.getLogger("mstar.cosmos3")

HALVES = {"vae_encoder": ("encoder", "quant_conv"), "vae_decoder": ("post_quant_conv", "decoder")}


class HalfVae:
    """diffusers' Wan VAE with one node's weights. The other half stays on the meta device."""

    def __init__(self, context: NodeContext, node: str) -> None:
        assert context.checkpoint is not None
        folder = context.checkpoint / "vae"
        weights = Weights(folder, WEIGHTS_STEM, context.device, context.dtype, context.advance)
        with torch.device("meta"):
            self.module: Any = AutoencoderKLWan.from_config(read_json(folder / "config.json"))
        for name in HALVES[node]:
            part = self.module.get_submodule(name)
            loaded = {
                key: weights.whole(f"{name}.{key}", *meta.shape) for key, meta in part.state_dict().items()
            }
            part.load_state_dict(loaded, assign=True)
        self.module.eval().requires_grad_(False)
        self.config = read_vae(context.checkpoint)
        if lacks_conv3d(context.device, context.dtype):
            log.warning(
                "this cuDNN has no sound 16-bit 3-D convolution, so %s runs 2-D ones; for the usual "
                "kernels, install a torch that comes with cuDNN 9.16 or later",
                node,
            )
        config = self.module.config
        self.mean = torch.tensor(config.latents_mean, device=context.device).view(-1, 1, 1, 1)
        self.inverse_std = 1 / torch.tensor(config.latents_std, device=context.device).view(-1, 1, 1, 1)


class VaeEncoder(Node):
    weight_files = ("vae/*.safetensors",)
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.vae = HalfVae(context, "vae_encoder") if context.is_first else None

    def warm_up(self) -> None:
        if self.vae:
            self._encode(self.vae, Image.new("RGB", (32, 32)), 32, 32)

    @step
    def encode(self, state: RequestState, picture: bytes, width: int, height: int) -> Tensor | None:
        """The first latent frame. The VAE is causal, so it does not depend on later frames."""
        if not self.vae:
            return None
        image = open_picture(picture, self.context.config.limits.max_input_pixels)
        return self._encode(self.vae, image, width, height)

    def _encode(self, vae: HalfVae, image: Image.Image, width: int, height: int) -> Tensor:
        frame = cover(image, width, height).to(self.context.device, self.context.dtype)
        with best_conv3d(frame):
            latent: Tensor = vae.module.encode(frame[:, :, None].contiguous()).latent_dist.mode()[0]
        return (latent - vae.mean) * vae.inverse_std


def cover(image: Image.Image, width: int, height: int) -> Tensor:
    """Resized to cover the frame and cut to its centre: [1, 3, height, width] in -1..1."""
    wide, high = covering_size(image.size, width, height)
    pixels = torch.from_numpy(np.array(image)).movedim(-1, 0)[None].float()
    pixels = F.interpolate(pixels, (high, wide), mode="bilinear", antialias=True)
    pixels = pixels.narrow(2, round((high - height) / 2), height).narrow(3, round((wide - width) / 2), width)
    return pixels.round().clamp_(0, 255) / 127.5 - 1


@dataclass
class Decoding:
    latents: tuple[Tensor, ...]  # a frame each
    strips: list[StripDecoder]  # those that are still to finish


class VaeDecoder(Node):
    """A step decodes one latent frame of one strip, so at most four frames are ever held as floats."""

    weight_files = ("vae/*.safetensors",)
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint is not None
        checker = Options.of(context.config.model_kwargs).checker(
            Architecture.read(context.checkpoint).pipeline
        )
        self.guardrail = Guardrail(checker, context.device) if checker and context.is_first else None
        self.vae = HalfVae(context, "vae_decoder") if context.is_first else None
        self.writers = ThreadPoolExecutor(2, "write")  # two, so that a PNG need not wait for an mp4

    def warm_up(self) -> None:
        if self.vae:
            state = RequestState(0, Path())
            self.start(state, torch.zeros(len(self.vae.mean), 2, 2, 2))
            for _ in range(2):
                self.decode(state)

    @step
    def start(self, state: RequestState, latents: Tensor, strips: int = 1) -> None:
        if not (vae := self.vae):
            return
        state.clear()  # of a try that ran out of memory
        _, count, height, width = latents.shape
        latents = (latents.to(self.context.device) / vae.inverse_std + vae.mean).to(self.context.dtype)
        pieces = (Strip.of(vae.config, height, strips, index) for index in range(strips))
        state["decoding"] = Decoding(
            vae.module.post_quant_conv(latents[None]).split(1, 2),
            [StripDecoder(vae.module.decoder, strip, has_later_frames=count > 1) for strip in pieces],
        )
        scale = vae.module.config.scale_factor_spatial
        shape = 1 + FRAMES_PER_LATENT * (count - 1), scale * height, scale * width, 3
        state["frames"] = np.empty(shape, np.uint8)

    @step
    def decode(self, state: RequestState) -> None:
        if not (vae := self.vae):
            return
        decoding: Decoding = state["decoding"]
        decode, patch = decoding.strips[0], vae.config.patch_size or 1
        at, rows = decode.frames_done, decode.strip.output
        with best_conv3d(decoding.latents[at]):
            pixels = unpatchify(decode(decoding.latents[at]), patch)[0].float()
        levels = pixels.mul_(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().byte().movedim(0, -1)
        end = 1 + FRAMES_PER_LATENT * at
        frames = state["frames"][end - len(levels) : end, patch * rows.start : patch * rows.stop]
        torch.from_numpy(frames).copy_(levels)
        if decode.frames_done == len(decoding.latents):
            del decoding.strips[0]
        if not decoding.strips:
            del state["decoding"]

    @step
    def check_prompt(self, state: RequestState, prompt: str) -> Verdict:
        return self.guardrail.check_prompt(prompt) if self.guardrail else "failed"

    @step
    def check_frames(self, state: RequestState) -> Verdict:
        if not self.guardrail:
            return "failed"
        verdict, state["frames"] = self.guardrail.check_frames(state["frames"])
        return verdict

    @step
    def write(
        self, state: RequestState, output_format: str, fps: float, quality: int
    ) -> Future[ResultFile] | None:
        if not self.vae:
            return None
        frames: Frames = state.pop("frames")
        path, file = state.new_file()

        def run() -> ResultFile:
            write_media(path, frames, output_format, fps, quality)
            return file

        return self.writers.submit(run)
