"""`Cosmos3Request`: the fields that Cosmos3 adds to a diffusion request."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, field_validator

from mstar import bounded_json
from mstar.media.upload_check import Reading
from mstar.media.uploads import CONTROL_PREFIX
from mstar.models.cosmos3.actions import CANVASES, DOMAINS, DROID_WIDTH, Mode, ViewPoint
from mstar.models.diffusion.foreign_fields import is_set
from mstar.models.diffusion.media_request import Count, Number
from mstar.models.diffusion.request import DiffusionRequest, Guidance, Interval, is_within
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT, frames_in, latent_frames_in
from mstar.refusal import refuse

T = TypeVar("T")
Several = Annotated[tuple[T, ...], Field(fail_fast=True)]  # listing every fault would hold the GIL

SOUND_ALIASES = ("enable_sound", "sound_gen")
CLIP_FIELDS = ("condition_frame_indexes_vision", "condition_video_keep")
ACTION_FIELDS = (
    "domain_name",
    "action_chunk_size",
    "raw_action_dim",
    "action",
    "robot_state",
    "resolution_tier",
    "view_point",
)
CONTROL_FIELDS = (
    "control_guidance",
    "control_guidance_interval",
    "num_video_frames_per_chunk",
    "num_conditional_frames",
    "emphasize_control_in_prompt",
)
# The kinds of control video, in the model's order, and what each shows.
HINTS = {
    "edge": "edges",
    "blur": "blurred frames",
    "depth": "depth",
    "seg": "segments",
    "wsm": "a driving scene's map and boxes",
}
LARGEST_FLOAT32 = 3.4e38
GRIPPER_SLACK = 0.1  # by which a sensor may read outside 0 to 1


class Cosmos3Request(DiffusionRequest):
    """The defaults here are diffusers' pipeline's, which is what a stored job of format 1 means."""

    server_fields: ClassVar = {*DiffusionRequest.server_fields, "plays_clip", "canvas", "chunk_index"}
    kinds: ClassVar = {
        "image": {"num_frames", "seconds", "generate_sound", "sound_duration", *SOUND_ALIASES},
        "video": {"n"},
        "action": {"n", "generate_sound", *SOUND_ALIASES},
        "control": {"n", "num_frames", "seconds", "generate_sound", "sound_duration", *SOUND_ALIASES},
    }
    unserved: ClassVar = {
        **DiffusionRequest.unserved,
        "sound as an input is not served; set generate_sound to make some": "sound audio",
        "there is no such parameter; send `action`, as rows of numbers": "actions raw_actions",
        "the width is the checkpoint's, and the rate is `fps`": "action_dim action_fps",
        "this server reads no path, so send `action`, as rows of numbers": "action_path",
        "the noise of every stream comes from `seed`": "sound_latents action_latents",
        "send it in control_videos, as a data URI, or upload it as control_depth and so on": "control_path "
        + " ".join(HINTS),
    }
    descriptions: ClassVar = {
        **DiffusionRequest.descriptions,
        "recipe": "Whose defaults and captions to take: NVIDIA's, or those of diffusers' pipeline.",
        "use_karras_sigmas": "Take Karras sigmas, in place of flow_shift.",
        "use_system_prompt": "Put the system prompt of the model's training before the prompt.",
        "use_resolution_template": "Add the size to the prompt.",
        "use_duration_template": "Add the length and the rate to the prompt.",
        "condition_video_keep": "Which end of the clip to go on from.",
        "condition_frame_indexes_vision": "The latent frames that the clip gives.",
        "generate_sound": "Give the video sound.",
        "sound_duration": "The sound's seconds, if not the video's.",
        "action_mode": "policy gives actions, forward_dynamics takes them, inverse_dynamics finds them.",
        "domain_name": "The robot or the camera, such as droid_lerobot.",
        "domain_id": "The domain's number, for one that has no name here.",
        "action_chunk_size": "How many actions. The video has one frame more.",
        "raw_action_dim": "The width of an action, if not the domain's usual one.",
        "action": "For forward_dynamics, the actions as rows of numbers.",
        "robot_state": "For the DROID policy: 7 joints in radians, and the gripper from 0 (open) to 1.",
        "format_prompt_as_json": "With actions, write the instruction into a JSON caption.",
        "resolution_tier": "With actions, the size that the model sees: 256, 480, 704 or 720.",
        "view_point": "With actions, where the camera is.",
        **{CONTROL_PREFIX + hint: f"A control video of {shows}." for hint, shows in HINTS.items()},
        "control_guidance": "How hard the control videos are followed. 1 turns this guidance off.",
        "control_guidance_interval": "The timesteps that get control_guidance.",
        "num_video_frames_per_chunk": "With control videos, the frames that are made at once.",
        "num_conditional_frames": "The frames by which those chunks overlap.",
        "emphasize_control_in_prompt": "Add NVIDIA's sentence on following the control videos to the prompt.",
    }

    recipe: Literal["nvidia", "diffusers"] = "diffusers"
    use_karras_sigmas: bool | None = None  # None leaves it to the checkpoint, as for the next
    use_system_prompt: bool | None = None
    use_resolution_template: bool = True
    use_duration_template: bool = True
    condition_frame_indexes_vision: Several[Annotated[Number[int], Field(ge=0)]] = (0, 1)
    condition_video_keep: Literal["first", "last"] = "first"
    plays_clip: bool = False  # by time, with square pixels. Format 1's jobs took frames as they are stored
    generate_sound: bool = False
    sound_duration: Annotated[Number[float], Field(gt=0)] | None = None
    action_mode: Mode | None = None
    domain_name: str | None = None
    domain_id: Annotated[Number[int], Field(ge=0)] | None = None
    action_chunk_size: Count | None = None
    raw_action_dim: Count | None = None
    action: Several[Several[Number[float]]] | None = None
    robot_state: Several[Number[float]] | None = None  # for the DROID policy alone
    format_prompt_as_json: bool = True
    resolution_tier: Number[int] = 480
    view_point: ViewPoint = "ego_view"
    canvas: tuple[int, int] | None = None  # with actions, the size at which the upload is encoded
    control_guidance: Guidance = 1.0
    control_guidance_interval: Interval | None = None
    num_video_frames_per_chunk: Count | None = None  # None for all at once
    num_conditional_frames: Annotated[Number[int], Field(ge=0)] = 1
    emphasize_control_in_prompt: bool = False
    chunk_index: int = 0

    @field_validator("condition_frame_indexes_vision", "action", "robot_state", mode="before")
    @classmethod
    def _parse_list(cls, value: object) -> object:
        if not isinstance(value, str):
            return [value] if type(value) is int else value
        try:
            return bounded_json.loads(value if value.lstrip().startswith("[") else f"[{value}]")
        except ValueError:
            raise ValueError("should be a JSON list") from None

    @field_validator("action")
    @classmethod
    def _check_action(cls, rows: tuple[tuple[float, ...], ...] | None) -> object:
        if any(abs(value) > LARGEST_FLOAT32 for row in rows or () for value in row):
            raise ValueError("should have numbers that fit float32")
        return rows

    @field_validator("robot_state")
    @classmethod
    def _check_state(cls, state: tuple[float, ...] | None) -> object:
        if state is None:
            return None
        if len(state) != DROID_WIDTH:
            raise ValueError("should be 8 numbers: the positions of 7 joints and of the gripper")
        *joints, gripper = state
        if max(map(abs, joints)) > math.tau or not -GRIPPER_SLACK <= gripper <= 1 + GRIPPER_SLACK:
            raise ValueError("should have the joints in radians, and the gripper from 0 (open) to 1 (closed)")
        return state

    @field_validator("negative_prompt", mode="before")
    @classmethod
    def _dump_object(cls, prompt: object) -> object:
        """NVIDIA's is a JSON file, which its code sends to the model on one line."""
        return json.dumps(prompt) if isinstance(prompt, dict) else prompt

    @field_validator("domain_name")
    @classmethod
    def _check_domain(cls, name: str | None) -> str | None:
        if name is not None and name not in DOMAINS:
            raise ValueError(
                f"should be left out for domain_id, or be one of the domains {', '.join(DOMAINS)}"
            )
        return name

    @field_validator("resolution_tier")
    @classmethod
    def _check_tier(cls, tier: int) -> int:
        if tier not in CANVASES:
            raise ValueError(f"should be one of {', '.join(map(str, CANVASES))}")
        return tier

    @property
    def hints(self) -> tuple[str, ...]:
        """The kinds of its control videos."""
        return self.further_inputs

    @property
    def kind(self) -> str:
        if (self.hints or "control" in self.modalities) and "image" not in self.modalities:
            return "control"
        has_actions = self.action_mode or "action" in self.modalities
        return "action" if has_actions and "image" not in self.modalities else super().kind

    @property
    def streams(self) -> list[str]:
        has_mp4 = self.decoded_modality and self.output_format == "mp4"
        wanted = {
            "sound": self.generate_sound and (has_mp4 or "audio" in self.modalities),
            "action": self.action_mode in ("policy", "inverse_dynamics"),
        }
        return super().streams + [name for name, is_wanted in wanted.items() if is_wanted]

    @property
    def length_field(self) -> str:
        return "action_chunk_size" if self.action_mode else super().length_field

    @property
    def output_frames(self) -> int:
        return self.num_frames if self.hints else super().output_frames

    @property
    def caches_steps(self) -> bool:
        return not self.hints and super().caches_steps

    @property
    def chunk_frames(self) -> int:
        """With control videos, the frames that are denoised at once. A shorter video is padded to them."""
        asked = (self.num_video_frames_per_chunk or self.num_frames) if self.num_frames > 1 else 1
        return frames_in(latent_frames_in(asked + FRAMES_PER_LATENT - 1))

    @property
    def chunk_starts(self) -> range:
        if self.num_frames <= self.chunk_frames:
            return range(1)
        overlap = self.num_conditional_frames
        return range(0, self.num_frames - overlap, self.chunk_frames - overlap)

    def chunk(self, index: int) -> Self:
        """Return the request for one of a control video's chunks."""
        return self.replace(num_frames=self.chunk_frames, chunk_index=index)

    def control_guidance_at(self, timestep: float) -> float:
        return self.control_guidance if is_within(timestep, self.control_guidance_interval) else 1

    def passes_at(self, timestep: float) -> list[int]:
        """A last pass has the prompt, and no control videos."""
        is_needed = bool(self.hints) and self.control_guidance_at(timestep) != 1
        return super().passes_at(timestep) + [1 + self.is_guided] * is_needed

    def guide(self, velocities: Mapping[int, Any], timestep: float) -> Any:
        rest = dict(velocities)
        if (free := rest.pop(1 + self.is_guided, None)) is not None:
            rest[0] = free + self.control_guidance_at(timestep) * (rest[0] - free)
        return super().guide(rest, timestep)

    def idle_fields(self) -> set[str]:
        idle = super().idle_fields()
        if self.action_mode or self.starts_from != "video":
            idle |= {*CLIP_FIELDS}
        if not self.action_mode:
            idle |= {*ACTION_FIELDS, "domain_id", "format_prompt_as_json"}
        if not self.generate_sound:
            idle |= {"sound_duration"}
        return idle if self.hints else idle | {*CONTROL_FIELDS}

    @property
    def clean_frames(self) -> tuple[int, ...]:
        if self.chunk_index:
            return tuple(range(latent_frames_in(self.num_conditional_frames)))
        if self.action_mode == "inverse_dynamics":
            return tuple(range(self.latent_frames))
        if self.starts_from == "video" and not self.action_mode:
            return tuple(sorted(set(self.condition_frame_indexes_vision)))
        return super().clean_frames

    @property
    def encoded_size(self) -> tuple[int, int]:
        return self.canvas or super().encoded_size

    @property
    def medium(self) -> str:
        """What its caption calls it."""
        return "image" if self.num_frames == 1 else "video"

    @property
    def domain(self) -> int:
        return DOMAINS[str(self.domain_name)].id if self.domain_id is None else self.domain_id

    @property
    def sound_seconds(self) -> float:
        return self.sound_duration or self.num_frames / self.fps

    def reading(self, max_pixels: int, max_frames: int) -> Reading:
        reading = super().reading(max_pixels, max_frames)
        reading["fps"] = self.fps if self.plays_clip else None
        reading["from_end"] = self.condition_video_keep == "last" and not self.action_mode
        return reading

    @classmethod
    def rename(cls, fields: dict[str, Any]) -> dict[str, Any]:
        renamed = {name: value for name, value in fields.items() if name not in SOUND_ALIASES}
        for alias in fields.keys() & SOUND_ALIASES:
            renamed["generate_sound"] = (
                fields[alias] if is_set(fields[alias]) else renamed.get("generate_sound", False)
            )
        return super().rename(renamed)

    @classmethod
    def parse(cls, fields: Mapping[str, Any], modalities: Sequence[str]) -> Self:
        """Drop the false, 0 or empty values that clients send for the modes that they do not use."""
        has_mode = is_set(fields.get("action_mode"))
        idle = ["action_mode", "sound_duration", "condition_video_keep", *(() if has_mode else ACTION_FIELDS)]
        used = {name: value for name, value in fields.items() if name not in idle or is_set(value)}
        for name in ("generate_sound", "condition_frame_indexes_vision"):
            if used.get(name) in ("", {}) or (name in CLIP_FIELDS and used.get(name) is False):
                del used[name]
        if (tier := used.pop("image_size", None)) and (has_mode or "action" in modalities):  # NVIDIA's name
            if str(used.setdefault("resolution_tier", tier)) != str(tier):
                refuse("image_size", "it is another name for resolution_tier; give only one")
        elif is_set(tier):
            refuse("image_size", "it needs action_mode; set the size of anything else with size")
        return super().parse(used, modalities)

    def check_asked(self, multiple: int) -> None:
        """With actions the size is the upload's own and the frames are the chunk's, so any will do."""
        if self.kind != "action":
            super().check_asked(multiple)

    def check_as_default(self) -> None:
        for name in filter(self.asked, ("action", "robot_state")):
            refuse(name, "it belongs to each request and has no default; remove it")
        if self.action_mode and "action" not in self.modalities:
            refuse("action_mode", "its default goes under request_defaults.action")
        for name in filter(self.asked, ("size", "width", "height") if self.kind == "action" else ()):
            refuse(name, "the input and resolution_tier set the size with actions; remove it")

    def over(self, base: Self) -> Self:
        merged, shift = super().over(base), self.flow_shift
        if shift and self.use_karras_sigmas:
            refuse("flow_shift", "Karras sigmas have no shift; leave it or use_karras_sigmas out")
        if shift or self.use_karras_sigmas:  # each takes the other's place
            merged = merged.replace(flow_shift=shift, use_karras_sigmas=not shift)
        if self.domain_name or self.domain_id is not None:
            merged = merged.replace(domain_name=self.domain_name, domain_id=self.domain_id)
        if (
            self.kind == "action"
            and (self.asked("num_frames") or self.seconds)
            and not self.action_chunk_size
        ):
            merged = merged.replace(action_chunk_size=max(1, merged.num_frames - 1))
        return merged
