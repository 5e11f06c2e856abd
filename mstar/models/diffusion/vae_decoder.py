"""The node `vae_decoder`, which decodes latents, has the guardrail check the frames, and writes the file.

The ranks of the entry's first SP group each hold the decoder, and share out the rows. The first of them
collects the frames. Ranks of other SP groups do nothing.
"""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from mstar.media.writing import Frames, Mp4Writer, Sound, write_media
from mstar.models.diffusion.flow import Verdict
from mstar.models.diffusion.guardrail import Guardrail
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.vae.decoding import ClipDecoder
from mstar.models.diffusion.vae.half import HalfVae
from mstar.models.node import NodeContext, RequestState, step
from mstar.protocol.values import ResultFile


class Encoding:
    """An mp4 that a thread of its own encodes, while the rank decodes the next frames."""

    def __init__(
        self, path: Path, file: ResultFile, fps: float, sound: tuple[bytes, int, int] | None
    ) -> None:
        self._writer, self._file = Mp4Writer(path, fps, Sound(*sound) if sound else None), file
        self._thread, self._added = ThreadPoolExecutor(1, "encode"), list[Future[None]]()

    def add(self, frames: Frames) -> None:
        self._added.append(self._thread.submit(self._writer.add, frames))

    def finish(self) -> Future[ResultFile]:
        def run() -> ResultFile:
            for each in self._added:
                each.result(0)  # which raises its error
            self._writer.finish()
            return self._file

        done = self._thread.submit(run)
        self._thread.shutdown(wait=False)
        return done

    def close(self) -> None:
        """It waits for at most the four frames that are being encoded."""
        self._thread.shutdown(cancel_futures=True)
        self._writer.close()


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
        state, rows = RequestState(), max(2, self.context.sp.world_size)
        self.start(state, torch.zeros(self.model.architecture.vae.z_dim, 2, rows, 2))
        for _ in range(2):
            self.decode(state)

    @step
    def start(
        self,
        state: RequestState,
        latents: Tensor,
        strips: int = 1,
        mp4: Mapping[str, Any] | None = None,
        tail: int = 0,
    ) -> None:
        """With `mp4`, which has the `fps` and the `sound`, that file is encoded as its frames come.

        The last `tail` frames are also kept unrounded, for a video that goes on from them.
        """
        if "encoding" in state:  # of a try that ran out of memory
            state.pop("encoding").close()
        state.pop("decoder", None)
        if self.vae:
            state["decoder"] = ClipDecoder(self.vae, latents, strips, self.context.sp, tail)
        if mp4 and self.context.is_first:
            state["encoding"] = Encoding(*state.new_file(), **mp4)
            state.cleanup.callback(state["encoding"].close)

    @step
    def decode(self, state: RequestState) -> bool | None:
        """Decode one latent frame of one strip. The last call returns whether all pixels were finite."""
        if not self.vae:
            return None
        decoder: ClipDecoder = state["decoder"]
        before = decoder.frames_done
        decoder.decode_next()
        if "encoding" in state and decoder.frames is not None and decoder.frames_done:
            state["encoding"].add(decoder.frames[before : decoder.frames_done])
        if decoder.strips:
            return None
        if (frames := state.pop("decoder").frames) is not None:
            state["frames"] = frames
        if len(decoder.tail):
            state["tail"] = decoder.tail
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
        if "encoding" in state:
            return cast(Encoding, state.pop("encoding")).finish()
        path, file = state.new_file()

        def run() -> ResultFile:
            write_media(path, frames, output_format, fps, quality, Sound(*sound) if sound else None)
            return file

        return self.writers.submit(run)
