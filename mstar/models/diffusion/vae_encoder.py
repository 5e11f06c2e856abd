"""The node `vae_encoder`. In a TP x SP entry, the first rank loads and runs it and the others do nothing."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, patchify
from PIL import Image
from torch import Tensor

from mstar.layers.convolution import best_conv3d
from mstar.media.clip import BadClip, read_frames
from mstar.media.colours import by_its_tags
from mstar.media.fitting import cover, stretch
from mstar.media.picture_decoder import open_picture
from mstar.media.raw_pictures import split_raw
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT
from mstar.models.diffusion.vae.half import HalfVae
from mstar.models.node import NodeContext, RequestState, step
from mstar.refusal import Refused

UNLIMITED = 2**31 - 1  # the upload has been held to the limits of the server that accepted it


class VaeEncoder(DiffusionNode):
    reads_only_through_mstar = True

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.vae = HalfVae(context, "encoder") if context.is_first else None
        self.readers = ThreadPoolExecutor(2, "read")  # two, so that a picture need not wait for a clip

    def fit(self, image: Image.Image, request: Any) -> Tensor:
        """Bring one frame to the request's `encoded_size`, as [3, height, width] in -1..1."""
        return (stretch if request.starts_from == "video" else cover)(image, *request.encoded_size)

    def frames_of(self, images: Iterable[Image.Image], request: Any, state: RequestState) -> Iterable[Tensor]:
        """Return the frames to encode, from a clip's or from the first and any last picture."""
        return (self.fit(each, request) for each in images)

    def warm_up(self) -> None:
        self.begin(state := RequestState(), [torch.zeros(3, 32, 32, dtype=self.context.dtype)])
        self.encode(state)

    def begin(self, state: RequestState, frames: list[Tensor]) -> None:
        if self.vae:
            state["encoder"] = ClipEncoder(self.vae, frames)

    @step
    def read(
        self, state: RequestState, uploads: list[bytes], fields: Mapping[str, Any]
    ) -> Future[None] | None:
        """Decode the pictures or the clip, while the rank serves other steps."""
        request = self.request_of(fields)

        def images() -> Iterable[Image.Image]:
            if request.starts_from == "video":
                return read_frames(uploads[0], **request.reading(UNLIMITED, UNLIMITED))
            raw = [Image.frombytes("RGB", *each) for each in split_raw(uploads[0])]
            return raw or [by_its_tags(open_picture(data, UNLIMITED)) for data in uploads]

        return self.begin_reading(state, "video", lambda: self.frames_of(images(), request, state))

    def begin_reading(
        self, state: RequestState, field: str, read: Callable[[], Iterable[Tensor]]
    ) -> Future[None] | None:
        self.begin(state, frames := list[Tensor]())

        def run() -> None:
            try:
                frames.extend(each.to(self.context.dtype) for each in read())
            except BadClip as fault:  # it has passed the check, perhaps on a server with another FFmpeg
                raise Refused(f"{field}: {fault}", field) from None

        return self.readers.submit(run) if self.vae else None

    @step
    def encode(self, state: RequestState) -> Any:
        """Encode one more latent frame. Returns them all after the last."""
        if not self.vae:
            return None
        encoder: ClipEncoder = state["encoder"]
        encoder.encode_next()
        return None if encoder.frames else state.pop("encoder").latents()


class ClipEncoder:
    """Encodes one request with its own causal history, since the module's would mix up requests."""

    def __init__(self, vae: HalfVae, frames: list[Tensor]) -> None:
        """`frames` are 4k+1 of [3, height, width] on the host. They are dropped as they are encoded."""
        self.frames = frames
        self._vae = vae
        self._latents: list[Tensor] = []
        self._history = [None] * sum(
            isinstance(each, WanCausalConv3d) for each in vae.module.encoder.modules()
        )

    def encode_next(self) -> None:
        vae, count = self._vae, FRAMES_PER_LATENT if self._latents else 1
        x = torch.stack(self.frames[:count], 1)[None].to(vae.mean.device)
        del self.frames[:count]
        with best_conv3d(x):
            x = patchify(x, vae.config.patch_size or 1)
            x = vae.module.quant_conv(vae.module.encoder(x, feat_cache=self._history, feat_idx=[0]))
        self._latents.append(x[0, : vae.config.z_dim])  # the means. The rest are the variances

    def latents(self) -> Tensor:
        """Return [channels, frames, rows, columns]. The VAE is causal, so later frames would change none."""
        return (torch.cat(self._latents, 1) - self._vae.mean) * self._vae.inverse_std
