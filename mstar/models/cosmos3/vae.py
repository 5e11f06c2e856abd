"""The node `vae_decoder`, on diffusers' Wan VAE.

The ranks of the entry's first SP group each hold the decoder, and share out the rows. The first of them
collects the frames, checks them and writes the file. Ranks of other SP groups do nothing.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import Tensor

from mstar.layers.convolution import best_conv3d
from mstar.media.writing import Frames, Sound, write_media
from mstar.mesh import Layout
from mstar.models.cosmos3.architecture import Architecture
from mstar.models.cosmos3.guardrail.checks import Guardrail
from mstar.models.cosmos3.guardrail.verdict import Verdict
from mstar.models.cosmos3.options import Options
from mstar.models.cosmos3.sound import AudioDecoder
from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT
from mstar.models.diffusion.wan.decoding import StripDecoder
from mstar.models.diffusion.wan.half import HalfVae
from mstar.models.diffusion.wan.strips import Strip
from mstar.models.node import Node, NodeContext, RequestState, step
from mstar.protocol.values import ResultFile


@dataclass
class Decoding:
    latents: tuple[Tensor, ...]  # a frame each
    strips: list[StripDecoder]  # those that are still to finish
    total: Tensor  # of this rank's pixels so far, so it is finite only if they all are


class VaeDecoder(Node):
    """A step decodes one latent frame of one strip, so at most four frames are ever held as floats."""

    weight_files = ("vae/*.safetensors", *AudioDecoder.weight_files)
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint is not None
        checker = Options.of(context.config.model_kwargs).checker(
            Architecture.read(context.checkpoint).pipeline
        )
        self.guardrail = Guardrail(checker, context.device) if checker and context.is_first else None
        folder = context.checkpoint / "vae"
        self.vae = HalfVae(context, folder, "decoder") if context.is_in_first_sp_group else None
        is_placed = "audio_decoder" in Layout.of(context.config).nodes
        self.audio_decoder = None if is_placed else AudioDecoder(context)
        self.writers = ThreadPoolExecutor(2, "write")  # two, so that a PNG need not wait for an mp4

    def warm_up(self) -> None:
        if self.audio_decoder:
            self.audio_decoder.warm_up()
        if self.vae:
            state = RequestState(0, Path())
            self.start(state, torch.zeros(len(self.vae.mean), 2, max(2, self.context.sp.world_size), 2))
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
            [
                StripDecoder(vae.module.decoder, strip, self.context.sp, has_later_frames=count > 1)
                for strip in pieces
            ],
            torch.zeros(1, device=self.context.device),
        )
        if not self.context.is_first:
            return
        scale = vae.module.config.scale_factor_spatial
        shape = 1 + FRAMES_PER_LATENT * (count - 1), scale * height, scale * width, 3
        state["frames"] = np.empty(shape, np.uint8)

    @step
    def decode(self, state: RequestState) -> bool | None:
        """The last call returns whether all pixels were finite, so the host reads that once for a clip."""
        if not (vae := self.vae):
            return None
        decoding: Decoding = state["decoding"]
        decode, patch = decoding.strips[0], vae.config.patch_size or 1
        at, rows = decode.frames_done, [each.output for each in decode.shares]
        with best_conv3d(decoding.latents[at]):
            pixels = unpatchify(decode(decoding.latents[at]), patch)[0].float()
        decoding.total += pixels.sum()
        levels = pixels.mul_(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().byte().movedim(0, -1)
        end = 1 + FRAMES_PER_LATENT * at
        if parts := self._collect(levels, [patch * len(each) for each in rows]):
            frames = state["frames"][end - len(levels) : end, patch * rows[0].start : patch * rows[-1].stop]
            torch.from_numpy(frames).copy_(torch.cat(parts, 1))
        if decode.frames_done == len(decoding.latents):
            del decoding.strips[0]
        if decoding.strips:
            return None
        del state["decoding"]
        return bool(self.context.sp.all_reduce(decoding.total).isfinite())

    def _collect(self, levels: Tensor, heights: list[int]) -> list[Tensor]:
        """On the first rank, the rows of each rank that has some."""
        sp, (frames, _, *rest) = self.context.sp, levels.shape
        if sp.rank > 0:
            sp.exchange({0: levels} if sp.rank < len(heights) else {}, {}, levels)
            return []
        shapes = {rank: (frames, height, *rest) for rank, height in enumerate(heights) if rank > 0}
        return [levels, *sp.exchange({}, shapes, levels).values()]

    @step
    def decode_sound(self, state: RequestState, latents: Tensor) -> bytes | None:
        """Where the deployment does not place `audio_decoder`."""
        assert self.audio_decoder
        return self.audio_decoder.decode_sound(state, latents)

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
        self,
        state: RequestState,
        output_format: str,
        fps: float,
        quality: int,
        sound: tuple[bytes, int, int] | None = None,
    ) -> Future[ResultFile] | None:
        if not self.context.is_first:
            return None
        frames: Frames = state.pop("frames")
        path, file = state.new_file()

        def run() -> ResultFile:
            write_media(path, frames, output_format, fps, quality, Sound(*sound) if sound else None)
            return file

        return self.writers.submit(run)
