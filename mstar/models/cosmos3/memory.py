"""Cosmos3's `MemoryModel`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mstar.config import ConfigError, Limits
from mstar.mesh.shards import check_heads
from mstar.models.cosmos3.activations import Bytes, DitShard, decoding_bytes, encoding_bytes
from mstar.models.cosmos3.architecture import FRAMES_PER_LATENT, SIZE_MULTIPLE, Shapes
from mstar.models.cosmos3.generate import Job
from mstar.models.cosmos3.guardrail import footprint as guardrail
from mstar.models.cosmos3.options import NVIDIA_CHECKER
from mstar.models.cosmos3.params import Params
from mstar.models.cosmos3.settings import LONGEST_SIDE, Settings
from mstar.models.cosmos3.strips import MOST_STRIPS
from mstar.models.memory import PLANNED_PROMPT_TOKENS, MemoryModel, Places, ShapeFlags, Usage
from mstar.models.model import Refused


@dataclass(frozen=True)
class Clip:
    width: int
    height: int
    frames: int
    prompts: tuple[int, ...]  # the tokens of the prompt, and of the negative one if there is guidance
    has_picture: bool

    def __str__(self) -> str:
        size = f"{self.width}x{self.height}"
        return f"a {size} video of {self.frames} frames" if self.frames > 1 else f"a {size} image"

    @property
    def pixels(self) -> int:
        return self.width * self.height


@dataclass(frozen=True, eq=False)
class Cosmos3Memory(MemoryModel[Job, Clip]):
    shapes: Shapes
    checker: str | None
    defaults: Settings  # of a video
    limits: Limits
    itemsize: int
    is_on_cpu: bool

    param = "size"

    def shape_of(self, job: Job) -> Clip:
        settings, prompts = job.settings, tuple(len(ids) for ids in (job.prompt_ids, job.negative_ids) if ids)
        return Clip(settings.width, settings.height, settings.num_frames, prompts, job.picture is not None)

    def planned_shape(self, flags: ShapeFlags) -> Clip:
        try:
            params = Params.parse({"size": flags.size, "num_frames": flags.frames})
        except Refused as refusal:
            raise ConfigError(f"--{refusal.message.removeprefix('num_')}") from None
        width, height = params.size or (self.defaults.width, self.defaults.height)
        prompts = (flags.tokens or PLANNED_PROMPT_TOKENS,) * (1 if self.defaults.guidance_scale == 1 else 2)
        return Clip(width, height, params.num_frames or self.defaults.num_frames, prompts, flags.has_image)

    def series(self, like: Clip) -> Sequence[Sequence[Clip]]:
        longer = (
            dataclasses.replace(like, frames=frames)
            for frames in range(
                1 + FRAMES_PER_LATENT, min(self.limits.max_frames, 2**14) + 1, FRAMES_PER_LATENT
            )
        )
        larger = (_scaled(like, side) for side in range(SIZE_MULTIPLE, LONGEST_SIDE + 1, SIZE_MULTIPLE))
        return [
            list(filter(self.is_within_limits, each)) for each in (larger, longer if like.frames > 1 else ())
        ]

    def nodes_of(self, shape: Clip) -> list[str]:
        return ["dit", "vae_decoder", *["vae_encoder"] * shape.has_picture]

    def usage(self, shape: Clip, places: Places, room: int | None) -> Usage:
        vae, transformer = self.shapes.vae, self.shapes.transformer
        latents = (
            1 + (shape.frames - 1) // FRAMES_PER_LATENT,
            shape.height // vae.scale_factor_spatial,
            shape.width // vae.scale_factor_spatial,
        )
        lasting, phases, pieces, exclusive = {}, {}, {}, {}
        if place := places.get("dit"):
            check_heads("dit", place.tp_size, place.sp_size, transformer.num_attention_heads)
            shard, patch = DitShard(transformer, place, self.itemsize), transformer.latent_patch_size
            tokens = latents[0] * math.ceil(latents[1] / patch) * math.ceil(latents[2] / patch)
            lasting["kv"] = shard.conditioning_bytes(tokens, shape.prompts)
            phases["activations"] = shard.denoising_bytes(tokens, shape.prompts)
        if shape.has_picture and _runs_vae(places, "vae_encoder"):
            phases["encoding"] = Bytes(encoding_bytes(vae, shape.pixels, self.itemsize), 0)
        if _runs_vae(places, "vae_decoder"):
            frames = (
                3 * shape.pixels * shape.frames if self.is_on_cpu else 0
            )  # an accelerator's are on its host
            left = None if room is None else room - sum(lasting.values()) - frames
            pieces["vae_decoder"], decoding = self._fit_decoding(latents, left)
            if shape.frames > 1:
                exclusive["decoding"], decoding = decoding.between_steps, Bytes(decoding.peak, 0)
            phases["decoding"] = Bytes(decoding.peak + frames, decoding.between_steps + frames)
            if self._runs_guardrail(places):  # before the first step and after the last, so beside neither
                on_prompt = guardrail.prompt_check_bytes(max(shape.prompts), is_on_cpu=self.is_on_cpu)
                on_frames = guardrail.frames_check_bytes(shape.pixels, is_on_cpu=self.is_on_cpu)
                phases["guardrail"] = Bytes(max(on_prompt, on_frames + frames), frames)
        between_steps = max((each.between_steps for each in phases.values()), default=0)
        peaks = {name: each.peak for name, each in phases.items()}
        return Usage(lasting, peaks, between_steps, pieces, exclusive)

    def standing_bytes(self, places: Places) -> int:
        return guardrail.standing_bytes(is_on_cpu=self.is_on_cpu) if self._runs_guardrail(places) else 0

    def _runs_guardrail(self, places: Places) -> bool:
        """What a user's own checker takes is not known."""
        return self.checker == NVIDIA_CHECKER and _runs_vae(places, "vae_decoder")

    def _fit_decoding(self, latents: tuple[int, int, int], room: int | None) -> tuple[int, Bytes]:
        tried = {}
        for strips in range(1, min(MOST_STRIPS, latents[1]) + 1):
            tried[strips] = decoding_bytes(self.shapes.vae, latents, strips, self.itemsize)
            if room is None or tried[strips].peak <= room:
                break
        return min(tried.items(), key=lambda item: item[1].peak)

    def is_within_limits(self, shape: Clip) -> bool:
        return (
            shape.pixels <= self.limits.max_pixels
            and shape.frames <= self.limits.max_frames
            and shape.pixels * shape.frames <= self.limits.max_video_pixels
        )


def _runs_vae(places: Places, node: str) -> bool:
    return node in places and places[node].position == 0


def _scaled(clip: Clip, longer_side: int) -> Clip:
    scale = longer_side / max(clip.width, clip.height) / SIZE_MULTIPLE
    width, height = (SIZE_MULTIPLE * max(1, round(scale * side)) for side in (clip.width, clip.height))
    return dataclasses.replace(clip, width=width, height=height)
