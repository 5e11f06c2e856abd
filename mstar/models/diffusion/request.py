"""`DiffusionRequest`: the one value that is validated, stored with a job and passed to the steps."""

import re
from collections.abc import Mapping, Set
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field

from mstar import bounded_json
from mstar.media.upload_check import Reading
from mstar.models.diffusion.media_request import FORMATS, Count, Fps, MediaRequest, Number
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT, frames_in, latent_frames_in
from mstar.refusal import refuse

LEAST_SIZE_MULTIPLE = 16

Timestep = Annotated[Number[float], Field(ge=0)]
Guidance = Annotated[Number[float], Field(ge=0, le=100)]


def _parse_interval(interval: object) -> object:
    if isinstance(interval, str) and re.fullmatch(r"\[[^\[{]*\]", interval):
        interval = bounded_json.loads(interval)
    if not (isinstance(interval, list | tuple) and len(interval) == 2):
        raise ValueError("should be two timesteps, such as [400, 1000]")
    return interval


def _check_interval(pair: tuple[float, float]) -> tuple[float, float]:
    """Read as timesteps, a pair of fractions would silently turn guidance off."""
    if pair[0] > min(pair[1], 1000) or 0 < pair[1] <= 1:
        raise ValueError("should be [low, high] in timesteps from 0 to 1000, such as [400, 1000]")
    return pair


Interval = Annotated[
    tuple[Timestep, Timestep], BeforeValidator(_parse_interval), AfterValidator(_check_interval)
]


def is_within(timestep: float, interval: tuple[float, float] | None) -> bool:
    return interval is None or interval[0] <= timestep <= interval[1]


class DiffusionRequest(MediaRequest):
    """A family adds its own fields in a subclass. `request_defaults` takes the same ones.

    A stored job that lacks a field gets the default that stands here, so a new field's default must mean
    what older jobs meant. What a new request gets is the family's recipe.
    """

    kinds: ClassVar[Mapping[str, Set[str]]] = {"image": {"num_frames", "seconds"}, "video": {"n"}}
    """The sections of `request_defaults`, each with the fields above them that do not apply to it."""
    descriptions: ClassVar[Mapping[str, str]] = {
        **MediaRequest.descriptions,
        "guidance_interval": "The timesteps that get guidance, such as [400, 1000].",
        "flow_shift": "How far the schedule is shifted towards the noisy timesteps.",
        "max_sequence_length": "A prompt of more tokens is refused.",
        "step_cache": "Skip the steps that would change little. It is quicker, and gives other pixels.",
    }

    width: Count = 1024
    height: Count = 1024
    num_frames: Count = 1
    fps: Fps = 24.0
    negative_prompt: str = ""
    num_inference_steps: Count = 35
    guidance_scale: Guidance = 6.0
    guidance_interval: Interval | None = None
    flow_shift: Annotated[Number[float], Field(ge=0.01, le=100)] | None = None
    max_sequence_length: Count | None = None
    step_cache: bool = False

    # What follows from the fields.

    @property
    def kind(self) -> str:
        """The one of `kinds` whose defaults it gets."""
        return "image" if "image" in self.modalities else "video"

    @property
    def decoded_modality(self) -> str | None:
        """What its frames are given as, if they are wanted."""
        return next((each for each in self.modalities if each in FORMATS), None)

    @property
    def streams(self) -> list[str]:
        """The segments of the sequence whose latents are wanted. Any others are only denoised beside them."""
        return ["vision"] if self.decoded_modality else []

    @property
    def resolution(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def length_field(self) -> str:
        """The field that set `num_frames`, for a refusal to name."""
        return "seconds" if self.seconds else "num_frames"

    @property
    def latent_frames(self) -> int:
        return latent_frames_in(self.num_frames)

    @property
    def output_frames(self) -> int:
        """Fewer than `num_frames` where those do not fill the last latent frame."""
        return frames_in(self.latent_frames)

    @property
    def clean_frames(self) -> tuple[int, ...]:
        """The latent frames that its picture or clip gives."""
        return (0,) if self.starts_from else ()

    @property
    def encoded_frames(self) -> int:
        return frames_in(max(self.clean_frames) + 1) if self.clean_frames else 0

    @property
    def encoded_size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def caches_steps(self) -> bool:
        """The step cache watches the video's latents, so it needs some that are denoised."""
        return self.step_cache and len(self.clean_frames) < self.latent_frames

    @property
    def is_guided(self) -> bool:
        """Whether any step runs the negative prompt too. A family may vary the scale in `guidance_at`."""
        return self.guidance_scale != 1 or any(self.guidance_at(timestep) != 1 for timestep in (0, 1000))

    def guidance_at(self, timestep: float) -> float:
        return self.guidance_scale if is_within(timestep, self.guidance_interval) else 1

    def passes_at(self, timestep: float) -> list[int]:
        """Return the passes that a step runs: 0 has the prompt, and 1 the negative prompt."""
        return [0] if self.guidance_at(timestep) == 1 else [0, 1]

    def guide(self, velocities: Mapping[int, Any], timestep: float) -> Any:
        """Combine the velocities of those passes."""
        if 1 not in velocities:
            return velocities[0]
        return velocities[1] + self.guidance_at(timestep) * (velocities[0] - velocities[1])

    def idle_fields(self) -> set[str]:
        return super().idle_fields() | ({"num_frames", "fps"} if self.kind == "image" else set())

    def reading(self, max_pixels: int, max_frames: int) -> Reading:
        """Say how its clip is to be read."""
        count, fps = self.encoded_frames, self.fps
        return Reading(count=count, fps=fps, from_end=False, max_pixels=max_pixels, max_frames=max_frames)

    # From what a client sent to a whole request.

    def check_asked(self, multiple: int) -> None:
        """Refuse sizes and lengths that the model's latents cannot have."""

        def nearest(side: int) -> int:
            return max(1, round(side / multiple)) * multiple

        if self.size and any(side != nearest(side) for side in self.size):
            demand = "should have sides that are multiples of {}, such as {}x{}, but is {}x{}"
            refuse("size", demand.format(multiple, *map(nearest, self.size), *self.size))
        for name in "width", "height":
            if (side := self.asked(name)) and side % multiple:
                refuse(name, f"should be a multiple of {multiple}, such as {nearest(side)}, but is {side}")
        if (below := self.output_frames) != self.num_frames:
            demand = f"should be {FRAMES_PER_LATENT}k+1, such as {below} or {below + FRAMES_PER_LATENT}"
            refuse("num_frames", f"{demand}, but is {self.num_frames}")

    def check_as_default(self) -> None:
        """Refuse what `request_defaults` cannot hold, where this is one of its sections."""

    def over(self, base: Self) -> Self:
        """Return the request with all that it did not ask for taken from `base`."""
        own = self.model_fields_set | self.server_fields
        merged = self.replace(**{name: value for name, value in vars(base).items() if name not in own})
        width, height = self.size or (merged.width, merged.height)
        if (self.asked("width") or width, self.asked("height") or height) != (width, height):
            refuse("size", f"{width}x{height} contradicts width and height; give one or the other")
        frames, asked_frames = merged.num_frames, self.asked("num_frames")
        if seconds := self.seconds or (None if asked_frames else base.seconds):
            frames = 1 + FRAMES_PER_LATENT * max(1, round((seconds * merged.fps - 1) / FRAMES_PER_LATENT))
            if asked_frames not in (None, frames):
                why = (
                    f"{seconds:g} at {merged.fps:g} fps is {frames} frames, but num_frames is {asked_frames}"
                )
                refuse("seconds", f"{why}; give one or the other")
        return merged.replace(size=self.size, width=width, height=height, num_frames=frames, seconds=seconds)

    def check_medium(self) -> None:
        """Refuse what was asked for, and does not suit an image or does not suit a video."""
        medium = "image" if self.kind == "image" else "video"
        if medium == "image" and self.num_frames > 1:
            refuse(self.length_field, "an image has one frame, so ask for a video")
        self.check_format(medium)
