"""Cosmos3's other nodes: the framework's VAE with a robot's canvas and NVIDIA's guardrail, and sound."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_cosmos3_audio import Cosmos3AVAEAudioTokenizer
from PIL import Image
from torch import Tensor

from mstar.config import ConfigError
from mstar.media.clip import read_frames
from mstar.media.fitting import contain, levels, place, stretch
from mstar.media.uploads import CONTROL_PREFIX
from mstar.models.checkpoint import read_json
from mstar.models.cosmos3.actions import DROID_PICTURE
from mstar.models.cosmos3.guardrail.nvidia import NvidiaGuardrail
from mstar.models.cosmos3.model import WITHOUT_SOUND, Cosmos3
from mstar.models.cosmos3.request import Cosmos3Request
from mstar.models.diffusion import probes
from mstar.models.diffusion.node import DiffusionNode
from mstar.models.diffusion.vae.config import frames_in, latent_frames_in
from mstar.models.diffusion.vae_decoder import VaeDecoder
from mstar.models.diffusion.vae_encoder import UNLIMITED, VaeEncoder
from mstar.models.loading import load_module, open_weights
from mstar.models.measuring.rank import MetaRank, Reading
from mstar.models.measuring.samples import Samples
from mstar.models.memory import Place
from mstar.models.node import NodeContext, RequestState, step

FULL_SCALE = 2**15 - 1

Pcm = tuple[bytes, int, int]  # 16-bit and interleaved, with its rate and its channels


class Encoder(VaeEncoder):
    reads_only_through_mstar = True

    def fit(self, image: Image.Image, request: Cosmos3Request) -> Tensor:
        if request.hints:  # as the control videos are, so that it lines up with them
            return stretch(image, *request.encoded_size)
        return contain(image, *request.canvas) if request.canvas else super().fit(image, request)

    def frames_of(
        self, images: Iterable[Image.Image], request: Cosmos3Request, state: RequestState
    ) -> Iterable[Tensor]:
        if request.robot_state:
            return [fit_for_droid(list(images), *request.encoded_size)]
        return super().frames_of(images, request, state)

    @step
    def read_control(
        self, state: RequestState, clip: bytes, hint: str, fields: Mapping[str, Any], start: int
    ) -> Future[None] | None:
        """Read the chunk of a control video that begins at frame `start`. A short one goes on backwards."""
        request = self.request_of(fields)

        def read() -> list[Tensor]:
            reading = request.reading(UNLIMITED, UNLIMITED)
            reading |= {"count": min(start + request.chunk_frames, request.num_frames), "skip": start}
            frames = [self.fit(each, request).to(self.context.dtype) for each in read_frames(clip, **reading)]
            while len(frames) < request.chunk_frames:
                frames += frames[:0:-1] or frames
            return frames[: request.chunk_frames]

        return self.begin_reading(state, CONTROL_PREFIX + hint, read)

    @step
    def take_frames(self, state: RequestState, frames: Tensor) -> None:
        """Begin on what `Decoder.keep_chunk` has returned."""
        self.begin(state, list(frames.movedim(-1, 1).to(self.context.dtype)))


def fit_for_droid(cameras: Sequence[Image.Image], width: int, height: int) -> Tensor:
    """Put any outside cameras below the wrist's, at half its size, and fit the whole to the canvas."""

    def resized(pixels: Tensor, size: Sequence[int]) -> Tensor:
        """NVIDIA's server has no antialiasing, and rounds down."""
        is_there = pixels.shape[1:] == tuple(size)
        return pixels if is_there else F.interpolate(pixels[None], tuple(size), mode="bilinear")[0].floor_()

    whole, *outside = map(levels, cameras)
    if outside:
        halves = [resized(each, [side // 2 for side in whole.shape[1:]]) for each in outside]
        whole = torch.cat([whole, torch.cat(halves, 2)], 1)
    return place(resized(whole, DROID_PICTURE[::-1]).div_(127.5).sub_(1), width, height)


class AudioDecoder(DiffusionNode):
    """Runs diffusers' sound tokenizer on its first rank. Without sound it loads nothing."""

    reads_only_through_mstar = True
    model: Cosmos3

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        try:
            self.module = self._load() if context.is_first and not self.model.why_silent else None
        except (ConfigError, NotImplementedError) as error:
            raise ConfigError(f"{str(error).rstrip('.')}. {WITHOUT_SOUND}") from None

    def warm_up(self) -> None:
        if self.module:
            self.decode_sound(RequestState(), torch.zeros(self.module.config.vocoder_input_dim, 1))

    @step
    def decode_sound(self, state: RequestState, latents: Tensor) -> Pcm | None:
        """Returns None if a sample is not finite."""
        if not self.module:
            return None
        # Not the module's `decode`, whose clamp would hide an overflow.
        wave: Tensor = self.module.decoder(latents[None].to(self.context.device, self.context.dtype))[0].cpu()
        if not wave.isfinite().all():
            return None
        samples = wave.float().clamp_(-1, 1).mul_(FULL_SCALE).round_().short().numpy()
        return samples.T.astype("<i2").tobytes(), self.module.config.sampling_rate, len(wave)

    def _load(self) -> Any:
        weights = open_weights(self.context, "sound_tokenizer")
        with torch.device("meta"), warnings.catch_warnings(action="ignore", category=FutureWarning):
            fields = read_json(self.folder / "sound_tokenizer/config.json") | {"encoder_enabled": False}
            module: Any = Cosmos3AVAEAudioTokenizer.from_config(fields)
        load_module(module, "decoder", weights)
        for part in module.decoder.modules():
            # Otherwise each call would make, and keep, a second copy of every filter.
            with contextlib.suppress(ValueError):
                torch.nn.utils.remove_weight_norm(part)
        return module.requires_grad_(False)


class Decoder(VaeDecoder):
    """The VAE's decoder, which also decodes sound where `audio_decoder` is not placed."""

    reads_only_through_mstar = True
    guardrail_type = NvidiaGuardrail
    model: Cosmos3

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.audio_decoder = AudioDecoder(context) if self.model.sound_node == "vae_decoder" else None

    def warm_up(self) -> None:
        if self.audio_decoder:
            self.audio_decoder.warm_up()
        super().warm_up()

    @step
    def decode_sound(self, state: RequestState, latents: Tensor) -> Pcm | None:
        assert self.audio_decoder
        return self.audio_decoder.decode_sound(state, latents)

    @step
    def keep_chunk(self, state: RequestState, start: int, skip: int, total: int) -> Tensor | None:
        """Put the decoded frames at `start` of a video of `total`, less the first `skip`.

        Returns those of the tail that the next chunk starts from.
        """
        if (frames := state.pop("frames", None)) is None:
            return None
        if "video" not in state:
            state["video"] = np.empty((total, *frames.shape[1:]), np.uint8)
        state["video"][start + skip : start + len(frames)] = frames[skip : total - start]
        tail: Tensor | None = state.pop("tail", None)
        return None if tail is None else tail[: frames_in(latent_frames_in(len(tail)))]

    @step
    def join_chunks(self, state: RequestState) -> None:
        if "video" in state:
            state["frames"] = state.pop("video")


def probe(model: Cosmos3, folder: Path, samples: Samples) -> None:
    """Measure what any diffusion family has, and the sound decoder."""
    probes.probe(model, folder, samples)
    if (sound := model.architecture.sound) and not model.why_silent:
        rank, tokens, readings = MetaRank(model, folder, Place(1, 1, 0)), 25, list[Reading]()
        node = rank.node("audio_decoder")
        with rank.measuring(readings):
            node.decode_sound(RequestState(), torch.zeros(sound.vocoder_input_dim, tokens))
        samples.add("sound", ["tokens"], {"tokens": tokens}, readings[0].peak)
