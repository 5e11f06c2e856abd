"""The node `vae_encoder`. In a TP x SP entry, the first rank loads and runs it and the others do nothing."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mstar.media.clip import BadClip, read_frames
from mstar.media.colours import by_its_tags
from mstar.media.fitting import contain, cover, levels, place, stretch
from mstar.media.picture_decoder import open_picture
from mstar.media.upload_check import Reading
from mstar.models.cosmos3 import droid
from mstar.models.diffusion.wan.encoding import ClipEncoder
from mstar.models.diffusion.wan.half import HalfVae
from mstar.models.node import Node, NodeContext, RequestState, step
from mstar.refusal import Refused


def fit_for_droid(image: Image.Image, width: int, height: int) -> Tensor:
    """As NVIDIA's server does: with no antialiasing, and rounded down."""
    resized = F.interpolate(levels(image)[None], droid.PICTURE[::-1], mode="bilinear")[0].floor()
    return place(resized / 127.5 - 1, width, height)


FITTINGS = {"cover": cover, "stretch": stretch, "contain": contain, "droid": fit_for_droid}


class VaeEncoder(Node):
    weight_files = ("vae/*.safetensors",)
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        assert context.checkpoint is not None
        self.vae = HalfVae(context, context.checkpoint / "vae", "encoder") if context.is_first else None
        self.readers = ThreadPoolExecutor(
            2, "read"
        )  # two, so that a robot's picture need not wait for a clip

    def warm_up(self) -> None:
        if self.vae:
            ClipEncoder(self.vae, [torch.zeros(3, 32, 32, dtype=self.context.dtype)]).encode_next()

    @step
    def read(
        self,
        state: RequestState,
        data: bytes,
        reading: Reading | None,
        max_pixels: int,
        fitting: str,
        width: int,
        height: int,
    ) -> Future[None] | None:
        """Decode a picture, or with `reading` a clip, while the rank serves other steps."""
        if not (vae := self.vae):
            return None
        frames: list[Tensor] = []
        state["encoder"] = ClipEncoder(vae, frames)

        def run() -> None:
            images: Iterable[Image.Image]
            if reading:
                images = read_frames(data, **reading)
            else:
                images = [by_its_tags(open_picture(data, max_pixels))]
            try:
                frames.extend(
                    FITTINGS[fitting](each, width, height).to(self.context.dtype) for each in images
                )
            except BadClip as fault:  # it has passed the check, perhaps on a server with another FFmpeg
                raise Refused(f"video: {fault}", "video") from None

        return self.readers.submit(run)

    @step
    def encode(self, state: RequestState) -> Tensor | None:
        """One more latent frame. Returns them all after the last."""
        if not self.vae:
            return None
        encoder: ClipEncoder = state["encoder"]
        encoder.encode_next()
        return None if encoder.frames else state.pop("encoder").latents()
