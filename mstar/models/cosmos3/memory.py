"""Cosmos3's `MemoryModel`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mstar.config import ConfigError, Limits
from mstar.mesh.shards import check_heads
from mstar.models.cosmos3 import modes
from mstar.models.cosmos3.actions import CANVASES
from mstar.models.cosmos3.activations import DitShard, sound_bytes
from mstar.models.cosmos3.architecture import SIZE_MULTIPLE, Shapes
from mstar.models.cosmos3.defaults import Defaults
from mstar.models.cosmos3.guardrail import footprint as guardrail
from mstar.models.cosmos3.job import Job
from mstar.models.cosmos3.options import NVIDIA_CHECKER
from mstar.models.cosmos3.params import Params
from mstar.models.cosmos3.settings import LONGEST_SIDE
from mstar.models.diffusion.wan.activations import decoding_bytes, encoding_bytes
from mstar.models.diffusion.wan.config import FRAMES_PER_LATENT, frames_in, latent_frames_in
from mstar.models.diffusion.wan.strips import MOST_STRIPS
from mstar.models.memory import PLANNED_PROMPT_TOKENS, Bytes, MemoryModel, Places, ShapeFlags, Usage
from mstar.refusal import Refused


@dataclass(frozen=True)
class Clip:
    width: int
    height: int
    frames: int
    prompts: tuple[int, ...]  # the tokens of the prompt, and of the negative one if there is guidance
    encoded_frames: int = 0
    canvas_pixels: int | None = None  # of an encoded frame, where that is not the output's size
    sound_tokens: int = 0
    actions: int = 0
    is_decoded: bool = True
    caches_steps: bool = False

    def __str__(self) -> str:
        size = f"{self.width}x{self.height}"
        if self.actions and not self.is_decoded:
            return f"a chunk of {self.actions} actions at {size}"
        kind = f"video of {self.frames} frames" if self.frames > 1 else "image"
        return f"a {size} {kind}{' with sound' * bool(self.sound_tokens)}"

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def latents(self, shapes: Shapes) -> tuple[int, int, int]:
        scale = shapes.vae.scale_factor_spatial
        return latent_frames_in(self.frames), self.height // scale, self.width // scale

    def tokens(self, shapes: Shapes) -> int:
        """Those that are denoised."""
        (frames, rows, columns), patch = self.latents(shapes), shapes.transformer.latent_patch_size
        patches = frames * math.ceil(rows / patch) * math.ceil(columns / patch)
        return patches + self.sound_tokens + self.actions


@dataclass(frozen=True, eq=False)
class Cosmos3Memory(MemoryModel[Job, Clip]):
    shapes: Shapes
    checker: str | None
    sound_node: str
    defaults: Defaults
    limits: Limits
    itemsize: int
    is_on_cpu: bool

    param = "size"

    def shape_of(self, job: Job) -> Clip:
        settings = job.settings
        return Clip(
            settings.width,
            settings.height,
            settings.num_frames,
            tuple(len(ids) for ids in (job.prompt_ids, job.negative_ids) if ids),
            frames_in(max(job.clean_frames) + 1) if job.source else 0,
            settings.canvas and math.prod(settings.canvas),
            job.soundtrack.tokens if job.soundtrack else 0,
            settings.num_frames - 1 if settings.action_mode else 0,
            "vision" in job.streams,
            job.caches_steps,
        )

    def planned_shape(self, flags: ShapeFlags) -> Clip:
        try:
            params = Params.parse({"size": flags.size, "num_frames": flags.frames})
        except Refused as refusal:
            raise ConfigError(f"--{refusal.message.removeprefix('num_')}") from None
        if flags.has_sound and (why := self.shapes.why_no_sound):
            raise ConfigError(f"--sound: {why}")
        if flags.actions and (why := self.shapes.why_no_actions):
            raise ConfigError(f"--actions: {why}")
        base = self.defaults.of("action" if flags.actions else "image" if flags.frames == 1 else "video")
        usual_size = CANVASES[base.resolution_tier][-1] if flags.actions else (base.width, base.height)
        frames = flags.actions + 1 if flags.actions else params.num_frames or base.num_frames
        is_guided = base.guidance_scale != 1 and not self.shapes.pipeline.distilled_sigmas
        sound = self.shapes.sound if flags.has_sound or base.generate_sound else None
        encoded = flags.input_frames or int(flags.has_image or bool(flags.actions))
        return Clip(
            *(params.size or usual_size),
            frames,
            (flags.tokens or PLANNED_PROMPT_TOKENS,) * (1 + is_guided),
            encoded_frames=min(encoded, frames),
            sound_tokens=modes.soundtrack_of(dataclasses.replace(base, num_frames=frames), sound).tokens
            if sound
            else 0,
            actions=flags.actions or 0,
            is_decoded=not flags.actions,
            caches_steps=base.step_cache,
        )

    def series(self, like: Clip) -> Sequence[Sequence[Clip]]:
        lengths = range(frames_in(2), min(self.limits.max_frames, 2**14) + 1, FRAMES_PER_LATENT)
        longer = (_lengthened(like, frames) for frames in lengths if like.frames > 1)
        larger = (_scaled(like, side) for side in range(SIZE_MULTIPLE, LONGEST_SIDE + 1, SIZE_MULTIPLE))
        return [list(filter(self.is_within_limits, each)) for each in (larger, longer)]

    def is_within_limits(self, shape: Clip) -> bool:
        return (
            shape.pixels <= self.limits.max_pixels
            and shape.frames <= self.limits.max_frames
            and shape.pixels * shape.frames <= self.limits.max_video_pixels
        )

    def nodes_of(self, shape: Clip) -> list[str]:
        nodes = ["dit", *["vae_decoder"] * bool(shape.is_decoded or self.checker)]
        nodes += ["vae_encoder"] * bool(shape.encoded_frames) + [self.sound_node] * bool(shape.sound_tokens)
        return list(dict.fromkeys(nodes))

    def usage(self, shape: Clip, places: Places, room: int | None) -> Usage:
        vae, transformer, latents = self.shapes.vae, self.shapes.transformer, shape.latents(self.shapes)
        lasting, phases, pieces, exclusive = {}, {}, {}, {}
        if place := places.get("dit"):
            check_heads("dit", place.tp_size, place.sp_size, transformer.num_attention_heads)
            shard, tokens = DitShard(transformer, place, self.itemsize), shape.tokens(self.shapes)
            lasting["kv"] = shard.conditioning_bytes(tokens, shape.prompts)
            phases["activations"] = shard.denoising_bytes(tokens, shape.prompts, shape.caches_steps)
        if shape.encoded_frames and _is_first(places, "vae_encoder"):
            pixels = shape.canvas_pixels or shape.pixels
            frames = self._on_cpu(3 * self.itemsize * pixels * shape.encoded_frames)
            encoding = encoding_bytes(vae, pixels, shape.encoded_frames > 1, self.itemsize)
            phases["encoding"] = Bytes(encoding.peak + frames, encoding.between_steps + frames)
        if shape.sound_tokens and self.shapes.sound and _is_first(places, self.sound_node):
            phases["sound"] = Bytes(sound_bytes(self.shapes.sound, shape.sound_tokens, self.itemsize), 0)
        frames = self._on_cpu(3 * shape.pixels * shape.frames) * shape.is_decoded
        if shape.is_decoded and (place := places.get("vae_decoder")) and place.is_in_first_sp_group:
            frames *= place.position == 0
            left = None if room is None else room - sum(lasting.values()) - frames
            pieces["vae_decoder"], decoding = self._fit_decoding(latents, place.sp_size, left)
            if latents[0] > 1:
                exclusive["decoding"], decoding = decoding.between_steps, Bytes(decoding.peak, 0)
            phases["decoding"] = Bytes(decoding.peak + frames, decoding.between_steps + frames)
        if self._runs_guardrail(places):  # before the first step and after the last, so beside neither
            on_prompt = guardrail.prompt_check_bytes(max(shape.prompts), is_on_cpu=self.is_on_cpu)
            on_frames = (
                guardrail.frames_check_bytes(shape.pixels, is_on_cpu=self.is_on_cpu) * shape.is_decoded
            )
            phases["guardrail"] = Bytes(max(on_prompt, on_frames + frames), frames)
        between_steps = max((each.between_steps for each in phases.values()), default=0)
        peaks = {name: each.peak for name, each in phases.items()}
        return Usage(lasting, peaks, between_steps, pieces, exclusive)

    def standing_bytes(self, places: Places) -> int:
        return guardrail.standing_bytes(is_on_cpu=self.is_on_cpu) if self._runs_guardrail(places) else 0

    def _on_cpu(self, frames_bytes: int) -> int:
        """An accelerator's frames are on its host."""
        return frames_bytes if self.is_on_cpu else 0

    def _runs_guardrail(self, places: Places) -> bool:
        """What a user's own checker takes is not known."""
        return self.checker == NVIDIA_CHECKER and _is_first(places, "vae_decoder")

    def _fit_decoding(self, latents: tuple[int, int, int], ranks: int, room: int | None) -> tuple[int, Bytes]:
        tried = {}
        for strips in range(1, min(MOST_STRIPS, latents[1]) + 1):
            tried[strips] = decoding_bytes(self.shapes.vae, latents, strips, ranks, self.itemsize)
            if room is None or tried[strips].peak <= room:
                break
        return min(tried.items(), key=lambda item: item[1].peak)


def _is_first(places: Places, node: str) -> bool:
    return node in places and places[node].position == 0


def _scaled(clip: Clip, longer_side: int) -> Clip:
    scale = longer_side / max(clip.width, clip.height) / SIZE_MULTIPLE
    width, height = (SIZE_MULTIPLE * max(1, round(scale * side)) for side in (clip.width, clip.height))
    return dataclasses.replace(clip, width=width, height=height)


def _lengthened(clip: Clip, frames: int) -> Clip:
    return dataclasses.replace(
        clip,
        frames=frames,
        encoded_frames=min(clip.encoded_frames, frames),
        sound_tokens=math.ceil(clip.sound_tokens * frames / clip.frames),
        actions=clip.actions and frames - 1,
    )
