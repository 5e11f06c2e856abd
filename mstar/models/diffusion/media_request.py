"""`MediaRequest`: the fields of any request for pictures, and how what a client sent becomes one."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from mstar import bounded_json
from mstar.media.uploads import LAST_IMAGE, Uploads
from mstar.models.diffusion.foreign_fields import GUARDRAIL_FIELDS, UNSERVED, check_foreign
from mstar.models.model import Request
from mstar.refusal import Refused, refuse, refuse_unserved

T = TypeVar("T")

FORMATS = {"image": ("png", "jpeg", "webp"), "video": ("mp4", "npy")}
LEAST_FPS, MOST_FPS = 0.1, 240.0
# What `Request` holds too, so that a stored job's settings leave it out.
ENVELOPE = {"prompt", "seed", "modalities", "starts_from", "has_last_image", "further_inputs"}
EXTRAS = ("extra_params", "extra_args")
DESCRIPTIONS = {
    "size": "The width and the height, such as 1280x720.",
    "num_frames": "The length in frames.",
    "seconds": "The length, in place of num_frames.",
    "fps": "Frames a second.",
    "num_inference_steps": "The number of denoising steps.",
    "guidance_scale": "How hard the prompt is followed. 1 turns guidance off.",
    "negative_prompt": "What to avoid.",
    "n": "How many to make. Output i has the seed plus i.",
    "output_format": "An image is png, jpeg or webp. A video is mp4, or npy for its exact pixels.",
    "output_compression": "The quality of a jpeg or a webp.",
    "image": "The picture to start from.",
    "video": "The clip to go on from.",
    LAST_IMAGE: "The picture to end with.",
}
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
Fps = Annotated[Number[float], Field(ge=LEAST_FPS, le=MOST_FPS)]
Unstored = Annotated[T | None, Field(exclude=True)]


class MediaRequest(BaseModel):
    model_config = ConfigDict(frozen=True)

    server_fields: ClassVar[Set[str]] = {*ENVELOPE, "notices"}
    """The fields that a client cannot send among the others."""
    unserved: ClassVar[Mapping[str, str]] = UNSERVED
    descriptions: ClassVar[Mapping[str, str]] = DESCRIPTIONS
    """What each field means, for `/docs`, the page and the reference. The page shows only these."""

    prompt: str = ""
    seed: int = 0
    modalities: tuple[str, ...] = ("video",)
    starts_from: Literal["image", "video"] | None = None
    has_last_image: bool = False
    further_inputs: tuple[str, ...] = ()  # the names of a family's own uploads
    notices: tuple[str, ...] = ()

    size: Unstored[tuple[int, int]] = None  # it becomes `width` and `height`
    n: Count = 1
    seconds: Annotated[Number[float], Field(gt=0, le=86400)] | None = None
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
        if not (
            isinstance(size, str)
            and (match := re.fullmatch(r"(\d{1,9}) ?[xX\u00d7] ?(\d{1,9})", size.strip()))
        ):
            raise ValueError('should be WIDTHxHEIGHT, such as "1280x720"')
        return int(match[1]), int(match[2])

    def asked(self, name: str) -> Any:
        """Return a field's value if the client sent it, and None if it is a default."""
        return getattr(self, name) if name in self.model_fields_set else None

    def replace(self, **changes: object) -> Self:
        """Return a copy with other values, in which the same fields count as asked for."""
        return self.model_construct(self.model_fields_set, **{**vars(self), **changes})

    def check_inputs(self, taken: Collection[str], needed: Collection[str]) -> None:
        """Refuse an upload that the model does not take, and the lack of one that it needs."""
        brought = list(filter(None, [self.starts_from, LAST_IMAGE * self.has_last_image]))
        for name in (name for name in brought if name not in taken):
            refuse_unserved(
                name,
                f"this checkpoint takes {' and '.join(taken) or 'no picture and no clip'}"
                + f", but no {name}" * bool(taken),
            )
        for name in (name for name in [*needed, *["image"] * self.has_last_image] if name not in brought):
            refuse(
                name,
                "it is missing, and "
                + ("this checkpoint needs one" if name in needed else f"{LAST_IMAGE} needs one"),
            )

    def check_format(self, medium: str) -> None:
        if self.output_format not in FORMATS[medium]:
            formats = " or ".join(FORMATS[medium])
            refuse("output_format", f"{medium}s come as {formats}, not {self.output_format}")
        if self.asked("output_compression") not in (None, 100) and self.output_format not in ("jpeg", "webp"):
            refuse("output_compression", "it applies only to jpeg and webp")

    def with_notice(self, notice: str) -> Self:
        return self.replace(notices=(*self.notices, notice))

    @classmethod
    def client_fields(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in cls.server_fields]

    @classmethod
    def field_schemas(cls, inputs: Collection[str]) -> dict[str, Any]:
        """Return the JSON Schema of each field that a client may send, those of its `inputs` included."""
        schemas = cls.model_json_schema()["properties"] | {"size": {"type": "string"}}
        fields = {name: schemas[name] for name in cls.client_fields()}
        fields |= {name: {"type": "string", "format": "data-url"} for name in inputs}
        for name in fields.keys() & cls.descriptions.keys():
            fields[name]["description"] = cls.descriptions[name]
        return fields

    def idle_fields(self) -> set[str]:
        """Return the fields that have no part in its result, and that a client might be refused for."""
        is_lossy = self.output_format in ("jpeg", "webp")
        return {"seconds"} if is_lossy else {"seconds", "output_compression"}

    def fields_to_repeat(self) -> dict[str, Any]:
        """Return what a client would send to get one output of it."""
        fields = self.model_dump(
            mode="json", exclude={*self.server_fields, *self.idle_fields()}, exclude_none=True
        )
        if "width" in fields and "height" in fields:
            fields = {"size": f"{fields.pop('width')}x{fields.pop('height')}"} | fields
        return fields | {"n": 1}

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
            if misplaced := sorted(extras.keys() & {"prompt", "seed", "priority", "n", "model"}):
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
    def parse_defaults(cls, fields: Mapping[str, Any], modality: str) -> Self:
        """Validate a section of `request_defaults`."""
        for name in ("prompt", "seed", "priority", "image", "video", LAST_IMAGE, "model"):
            if name in fields:
                raise Refused(f"{name}: it belongs to each request and has no default; remove it")
        return cls.parse(cls.rename(dict(fields)), [modality])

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


def envelope_of(request: Request, uploads: Uploads, further_inputs: Collection[str] = ()) -> dict[str, Any]:
    return {
        "prompt": request.prompt,
        "seed": request.seed,
        "modalities": request.modalities,
        "starts_from": uploads.first.field if uploads.first else None,
        "has_last_image": uploads.last is not None,
        "further_inputs": tuple(further_inputs),
    }
