"""`DiffusionRequest`: the one value that is validated, stored with a job and passed to the steps."""

import contextlib
import re
from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from mstar import bounded_json
from mstar.media.upload_check import Reading
from mstar.models.diffusion.foreign_fields import GUARDRAIL_FIELDS, UNSERVED, check_foreign
from mstar.models.diffusion.vae.config import FRAMES_PER_LATENT, frames_in, latent_frames_in
from mstar.refusal import Refused, refuse

T = TypeVar("T")

FORMATS = {"image": ("png", "jpeg", "webp"), "video": ("mp4", "npy")}
LEAST_FPS, MOST_FPS = 0.1, 240.0
LEAST_SIZE_MULTIPLE = 16
# What `Request` holds too, so that a stored job's settings leave it out.
ENVELOPE = {"prompt", "seed", "modalities", "starts_from"}
EXTRAS = ("extra_params", "extra_args")
HINTS = {
    "quality": "raise num_inference_steps for more",
    "moderation": "only the operator sets the guardrail",
    "response_format": "this server hosts no result URLs",
}


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


# A number may come as a string, as it does in a form.
Number = Annotated[T, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Count = Annotated[Number[int], Field(ge=1, lt=2**31)]
Timestep = Annotated[Number[float], Field(ge=0)]
Unstored = Annotated[T | None, Field(exclude=True)]


class DiffusionRequest(BaseModel):
    """A family adds its own fields in a subclass. `request_defaults` takes the same ones.

    A stored job that lacks a field gets the default that stands here, so a new field's default must mean
    what older jobs meant. What a new request gets is the family's recipe.
    """

    model_config = ConfigDict(frozen=True)

    server_fields: ClassVar[Set[str]] = {*ENVELOPE, "notices"}
    """The fields that a client cannot send among the others."""
    kinds: ClassVar[Mapping[str, Set[str]]] = {"image": {"num_frames", "seconds"}, "video": {"n"}}
    """The sections of `request_defaults`, each with the fields above them that do not apply to it."""
    unserved: ClassVar[Mapping[str, str]] = UNSERVED

    prompt: str = ""
    seed: int = 0
    modalities: tuple[str, ...] = ("video",)
    starts_from: Literal["image", "video"] | None = None
    notices: tuple[str, ...] = ()

    size: Unstored[tuple[int, int]] = None  # `over` turns it into the next two
    width: Count = 1024
    height: Count = 1024
    n: Count = 1
    num_frames: Count = 1
    seconds: Annotated[Number[float], Field(gt=0, le=86400)] | None = None
    fps: Annotated[Number[float], Field(ge=LEAST_FPS, le=MOST_FPS)] = 24.0
    negative_prompt: str = ""
    num_inference_steps: Count = 35
    guidance_scale: Annotated[Number[float], Field(ge=0, le=100)] = 6.0
    guidance_interval: tuple[Timestep, Timestep] | None = None
    flow_shift: Annotated[Number[float], Field(ge=0.01, le=100)] | None = None
    max_sequence_length: Count | None = None
    step_cache: bool = False
    output_format: Literal["png", "jpeg", "webp", "mp4", "npy"] = "mp4"
    output_compression: Annotated[Number[int], Field(ge=0, le=100)] = 100
    guardrails: Unstored[bool] = None  # it cannot change what the operator has set
    # OpenAI's fields, limited to the values that match this server's behaviour.
    response_format: Unstored[Literal["b64_json"]] = None
    quality: Unstored[Literal["auto", "standard"]] = None
    background: Unstored[Literal["auto", "opaque"]] = None
    moderation: Unstored[Literal["auto"]] = None
    user: Unstored[str] = None
    safety_identifier: Unstored[str] = None

    @field_validator("size", mode="before")
    @classmethod
    def _parse_size(cls, size: object) -> tuple[int, int]:
        if not (isinstance(size, str) and (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size.strip()))):
            raise ValueError('should be WIDTHxHEIGHT, such as "1280x720"')
        return int(match[1]), int(match[2])

    @field_validator("guidance_interval", mode="before")
    @classmethod
    def _parse_interval(cls, interval: object) -> object:
        if isinstance(interval, str) and re.fullmatch(r"\[[^\[{]*\]", interval):
            interval = bounded_json.loads(interval)
        if interval is not None and not (isinstance(interval, list | tuple) and len(interval) == 2):
            raise ValueError("should be two timesteps, such as [400, 1000]")
        return interval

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
        low, high = self.guidance_interval or (timestep, timestep)
        return self.guidance_scale if low <= timestep <= high else 1

    def reading(self, max_pixels: int, max_frames: int) -> Reading:
        """Say how its clip is to be read."""
        count, fps = self.encoded_frames, self.fps
        return Reading(count=count, fps=fps, from_end=False, max_pixels=max_pixels, max_frames=max_frames)

    def asked(self, name: str) -> Any:
        """Return a field's value if the client sent it, and None if it is a default."""
        return getattr(self, name) if name in self.model_fields_set else None

    def replace(self, **changes: object) -> Self:
        """Return a copy with other values, in which the same fields count as asked for."""
        return self.model_construct(self.model_fields_set, **{**vars(self), **changes})

    def with_notice(self, notice: str) -> Self:
        return self.replace(notices=(*self.notices, notice))

    # From what a client sent to a whole request.

    @classmethod
    def client_fields(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in cls.server_fields]

    @classmethod
    def merge_extras(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Other servers' clients put their model's own fields in an object, which wins over the rest."""
        merged = cls.rename({name: value for name, value in fields.items() if name not in EXTRAS})
        for name in EXTRAS:
            extras = fields.get(name) or {}
            with contextlib.suppress(ValueError):
                extras = bounded_json.loads(extras) if isinstance(extras, str) else extras
            if not isinstance(extras, dict):
                refuse(name, f"should be a JSON object, but is {bounded_json.excerpt(extras)}")
            if misplaced := sorted(extras.keys() & {"prompt", "seed", "n", "model"}):
                refuse(name, f"send {misplaced[0]} beside it, and not in it")
            merged |= cls.rename({key: value for key, value in extras.items() if value is not None})
        return merged

    @classmethod
    def rename(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Give each field that came under another server's name its own."""
        wishes = [name for name in GUARDRAIL_FIELDS if fields.get(name) in (True, "true", "True", "1")]
        rest = {name: value for name, value in fields.items() if name not in wishes}
        return {"guardrails": True} | rest if wishes else rest

    @classmethod
    def parse(cls, fields: Mapping[str, Any], modalities: Sequence[str]) -> Self:
        """Validate what a client sent. A refusal has the field as its `param` and as its first word."""
        own = cls.client_fields()
        for name in (name for name in fields if name not in own):
            check_foreign(name, fields[name], own, cls.unserved)
        given = {name: fields[name] for name in own if fields.get(name) is not None}
        if given.get("size") == "auto":
            del given["size"]
        try:
            return cls.model_validate(given).replace(modalities=tuple(modalities))
        except ValidationError as error:
            _refuse_invalid(error, given)

    def check_asked(self, size_multiple: int) -> None:
        """Refuse values that the model's latents or timesteps cannot have."""
        self.check_geometry(size_multiple)
        # Read as timesteps, a pair of fractions would silently turn guidance off.
        if (pair := self.guidance_interval) and (pair[0] > min(pair[1], 1000) or 0 < pair[1] <= 1):
            demand = "should be [low, high] in timesteps from 0 to 1000, such as [400, 1000]"
            refuse("guidance_interval", f"{demand}, but is [{pair[0]:g}, {pair[1]:g}]")

    def check_geometry(self, multiple: int) -> None:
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
        if self.output_format not in FORMATS[medium]:
            formats = " or ".join(FORMATS[medium])
            refuse("output_format", f"{medium}s come as {formats}, not {self.output_format}")
        if self.asked("output_compression") not in (None, 100) and self.output_format not in ("jpeg", "webp"):
            refuse("output_compression", "it applies only to jpeg and webp")


def _refuse_invalid(error: ValidationError, given: Mapping[str, Any]) -> NoReturn:
    first = error.errors()[0]
    name, *within = map(str, first["loc"])
    demand, value = first["msg"].removeprefix("Value error, ").removeprefix("Input "), given[name]
    if within:
        demand = "should be a row of numbers" if first["type"] == "tuple_type" else demand
        demand, value = f"{name}[{']['.join(within)}] {demand}", first["input"]
    shown = "NaN" if value != value else bounded_json.excerpt(value)
    hint = f"; {HINTS[name]}" if name in HINTS else ""
    raise Refused(f"{name}: {demand}, but is {shown}{hint}", name) from None
