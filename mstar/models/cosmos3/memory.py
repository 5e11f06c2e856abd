"""What Cosmos3 adds to the memory plan: the tokens of sound and actions, and NVIDIA's guardrail."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

from mstar.config import ConfigError
from mstar.models.cosmos3.actions import CANVASES
from mstar.models.cosmos3.architecture import Cosmos3Architecture
from mstar.models.cosmos3.guardrail import footprint as guardrail
from mstar.models.cosmos3.guardrail.files import NVIDIA_CHECKER
from mstar.models.cosmos3.recipes import NVIDIA_BY_HINT
from mstar.models.cosmos3.request import HINTS, Cosmos3Request
from mstar.models.diffusion.architecture import Architecture
from mstar.models.diffusion.flow import DiffusionJob
from mstar.models.diffusion.memory import DiffusionMemory, Shape, is_first
from mstar.models.memory import Bytes, Places, ShapeFlags


@dataclass(frozen=True)
class Cosmos3Shape(Shape):
    sound_tokens: int = 0
    actions: int = 0
    controls: int = 0
    all_frames: int = 0  # of a video that is made in chunks, each of `frames`

    def __str__(self) -> str:
        if self.actions and not self.is_decoded:
            return f"a chunk of {self.actions} actions at {self.width}x{self.height}"
        if self.controls:
            return (
                f"{super().__str__()} a chunk, with {self.controls} control video{'s' * (self.controls > 1)}"
            )
        return super().__str__() + " with sound" * bool(self.sound_tokens)

    def tokens(self, architecture: Architecture) -> int:
        return super().tokens(architecture) * (1 + self.controls) + self.sound_tokens + self.actions

    def lengthened(self, frames: int) -> Self:
        sound, actions = math.ceil(self.sound_tokens * frames / self.frames), self.actions and frames - 1
        return dataclasses.replace(super().lengthened(frames), sound_tokens=sound, actions=actions)


@dataclass(frozen=True, eq=False)
class Cosmos3Memory(DiffusionMemory):
    architecture: Cosmos3Architecture
    default_actions: Cosmos3Request
    checker: str | None
    sound_node: str

    def shape_of(self, job: DiffusionJob[Any]) -> Cosmos3Shape:
        shape = super().shape_of(job)
        return (
            self._with_controls(shape, job.request)
            if job.request.hints
            else self._with_streams(shape, job.request)
        )

    def frames_bytes(self, shape: Any) -> int:
        return int(super().frames_bytes(shape) * (1 + shape.all_frames / shape.frames))

    def planned_shape(self, flags: ShapeFlags) -> Cosmos3Shape:
        if flags.has_sound and (why := self.architecture.why_no_sound):
            raise ConfigError(f"--sound: {why}")
        if flags.actions and (why := self.architecture.why_no_actions):
            raise ConfigError(f"--actions: {why}")
        request, shape = self.planned_video(flags)
        if flags.controls:
            hinted = NVIDIA_BY_HINT["depth"].replace(further_inputs=tuple(HINTS)[: flags.controls])
            return self._with_controls(shape, hinted.replace(num_frames=shape.frames))
        if flags.actions:
            width, height = request.size or CANVASES[self.default_actions.resolution_tier][-1]
            request = self.default_actions.replace(width=width, height=height, num_frames=flags.actions + 1)
            encoded = min(shape.encoded_frames or 1, request.num_frames)
            shape = Shape.of(request, shape.prompts[:1] * (1 + request.is_guided))
            shape = dataclasses.replace(shape, encoded_frames=encoded)
        return self._with_streams(shape, request.replace(generate_sound=True) if flags.has_sound else request)

    def nodes_of(self, shape: Any) -> list[str]:
        own = ["vae_decoder"] * bool(self.checker) + [self.sound_node] * bool(shape.sound_tokens)
        return list(dict.fromkeys(super().nodes_of(shape) + own))

    def other_phases(self, shape: Any, places: Places) -> dict[str, Bytes]:
        phases, is_on_cpu = {}, self.config.device == "cpu"
        if shape.sound_tokens and is_first(places, self.sound_node):
            phases["sound"] = Bytes(self.profile.estimate("sound", {"tokens": shape.sound_tokens}), 0)
        if self._runs_guardrail(places):  # before the first step and after the last, so beside neither
            on_prompt = guardrail.prompt_check_bytes(max(shape.prompts), is_on_cpu=is_on_cpu)
            on_frames = guardrail.frames_check_bytes(shape.pixels, is_on_cpu=is_on_cpu) * shape.is_decoded
            frames = self.frames_bytes(shape)
            phases["guardrail"] = Bytes(max(on_prompt, on_frames + frames), frames)
        return phases

    def standing_bytes(self, places: Places) -> int:
        is_on_cpu = self.config.device == "cpu"
        return guardrail.standing_bytes(is_on_cpu=is_on_cpu) if self._runs_guardrail(places) else 0

    def _runs_guardrail(self, places: Places) -> bool:
        """What a user's own checker takes is not known."""
        return self.checker == NVIDIA_CHECKER and is_first(places, "vae_decoder")

    def _with_controls(self, shape: Shape, request: Cosmos3Request) -> Cosmos3Shape:
        frames, prompts = (
            request.chunk_frames,
            shape.prompts + shape.prompts[:1] * (request.control_guidance != 1),
        )
        chunk = dataclasses.replace(shape, frames=frames, encoded_frames=frames, prompts=prompts)
        return Cosmos3Shape(**vars(chunk), controls=len(request.hints), all_frames=request.num_frames)

    def _with_streams(self, shape: Shape, request: Cosmos3Request) -> Cosmos3Shape:
        sound = self.architecture.sound if request.generate_sound else None
        actions = request.num_frames - 1 if request.action_mode else 0
        return Cosmos3Shape(
            **vars(shape), sound_tokens=sound.tokens(request.sound_seconds) if sound else 0, actions=actions
        )
