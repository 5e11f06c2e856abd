"""The node `vae_decoder`, which decodes latents, has the guardrail check the frames, and writes the file.

The ranks of the entry's first SP group each hold the decoder, and share out the rows. The first of them
collects the frames. Ranks of other SP groups do nothing.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from mstar.media.writing import Frames, Sound, write_media
from mstar.models.diffusion.flow import Verdict
from mstar.models.diffusion.guardrail import Guardrail
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.vae.decoding import ClipDecoder
from mstar.models.diffusion.vae.half import HalfVae
from mstar.models.node import NodeContext, RequestState, step
from mstar.protocol.values import ResultFile


class VaeDecoder(DiffusionNode):
    reads_only_through_mstar = True
    guardrail_type: ClassVar[type[Guardrail]] = Guardrail

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        checker = self.model.checker if context.is_first else None
        self.guardrail = self.guardrail_type(checker, context.device) if checker else None
        self.vae = HalfVae(context, "decoder") if context.is_in_first_sp_group else None
        self.writers = ThreadPoolExecutor(2, "write")  # two, so that a PNG need not wait for an mp4

    def warm_up(self) -> None:
        state, rows = RequestState(0, Path()), max(2, self.context.sp.world_size)
        self.start(state, torch.zeros(self.model.architecture.vae.z_dim, 2, rows, 2))
        for _ in range(2):
            self.decode(state)

    @step
    def start(self, state: RequestState, latents: Tensor, strips: int = 1) -> None:
        state.clear()  # of a try that ran out of memory
        if self.vae:
            state["decoder"] = ClipDecoder(self.vae, latents, strips, self.context.sp)

    @step
    def decode(self, state: RequestState) -> bool | None:
        """Decode one latent frame of one strip. The last call returns whether all pixels were finite."""
        if not self.vae:
            return None
        decoder: ClipDecoder = state["decoder"]
        decoder.decode_next()
        if decoder.strips:
            return None
        if (frames := state.pop("decoder").frames) is not None:
            state["frames"] = frames
        return decoder.is_finite()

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
