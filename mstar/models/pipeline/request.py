"""`PipelineRequest`: the common fields, to which each pipeline's own parameters are added."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, create_model

from mstar.config import Limits
from mstar.models.diffusion.limits import check_amounts
from mstar.models.diffusion.media_request import Count, Fps, MediaRequest, Number
from mstar.models.pipeline.interface import Interface
from mstar.refusal import refuse, refuse_unserved

KINDS: dict[str, Any] = {
    "float": Number[float],
    "int": Annotated[Number[int], Field(gt=-(2**31), lt=2**31)],
    "bool": bool,
    "str": str,
}
COUNTS = ("width", "height", "num_frames", "num_inference_steps")
RATES = ("fps", "frame_rate")  # the names under which a pipeline is told its video's rate
USUAL_FPS = 16.0
FRAMES_MULTIPLE = 8  # 8k+1 frames suit VAEs that compress time by 4 and by 8


class PipelineRequest(MediaRequest):
    """A parameter that is None is left to the pipeline."""

    interface: ClassVar[Interface]

    fps: Fps = USUAL_FPS

    @classmethod
    def of(cls, interface: Interface) -> type["PipelineRequest"]:
        fields: dict[str, Any] = {
            name: (
                (Count if name in COUNTS else KINDS[each.kind]) | None,
                each.default or None if name in COUNTS else each.default,
            )
            for name, each in interface.parameters.items()
            if name not in (*cls.model_fields, *RATES)
        }
        fields |= dict.fromkeys(("width", "height") * interface.follows_picture, (Count | None, None))
        rates = (interface.parameters[name].default for name in RATES if name in interface.parameters)
        fields["fps"] = Fps, float(next(rates, None) or USUAL_FPS)
        fields["output_format"] = (
            cls.model_fields["output_format"].annotation,
            "mp4" if interface.modality == "video" else "png",
        )
        made = create_model(interface.class_name, __base__=cls, **fields)
        made.interface = interface
        own = (name for name in fields if name not in ("width", "height"))
        made.descriptions = {
            **dict.fromkeys(own, f"An argument of {interface.class_name}."),
            **cls.descriptions,
        }
        return made

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of the pipeline's `__call__`, but for its pictures and its generator."""
        given = vars(self) | dict.fromkeys(RATES, self.fps)
        own = {
            name: given[name] for name in self.interface.parameters if name not in MediaRequest.model_fields
        }
        own |= {name: int(own[name]) for name in RATES if name in own and self.fps.is_integer()}
        prompt = {"prompt": self.prompt} if self.interface.takes_prompt else {}
        return {name: value for name, value in own.items() if value is not None} | prompt

    def idle_fields(self) -> set[str]:
        return super().idle_fields() | ({"fps"} if self.interface.modality == "image" else set())

    def count(self, name: str) -> int | None:
        """Return one of `COUNTS`, if the pipeline has it and its value is known."""
        return getattr(self, name, None)

    @property
    def known_size(self) -> tuple[int, int] | None:
        """A side that comes alone stands for both."""
        width, height = self.count("width"), self.count("height")
        return (width or height or 0, height or width or 0) if width or height else None

    def with_notice_of(self, made: Mapping[str, Any]) -> Self:
        """Pipelines round a size or a length, and tell nobody."""
        sides = self.count("width"), self.count("height")
        asked = {"size": all(sides) and "{}x{}".format(*sides), "num_frames": self.count("num_frames")}
        changed = (name for name, value in asked.items() if value and made.get(name, value) != value)
        notices = (f"the pipeline made {name} {made[name]}, and not {asked[name]}" for name in changed)
        return self.replace(notices=(*self.notices, *notices))

    def over(self, base: Self) -> Self:
        """Return the request with all that it did not ask for taken from `base`."""
        own = self.model_fields_set | self.server_fields
        merged = self.replace(**{name: value for name, value in vars(base).items() if name not in own})
        if self.size and "width" in type(self).model_fields:
            sides = dict(zip(("width", "height"), self.size, strict=True))
            if not all(sides.values()) or any(self.asked(name) not in (None, sides[name]) for name in sides):
                refuse("size", "it must be above 0 and agree with width and height; give one or the other")
            merged = merged.replace(**sides)
        elif self.size not in (None, only := self.interface.size):
            why = "makes only {}x{}".format(*only) if only else "chooses the size itself"
            refuse_unserved("size", f"{self.interface.class_name} {why}")
        if merged.count("max_area") and not self.asked("max_area") and (size := merged.known_size):
            merged = merged.replace(max_area=math.prod(size))  # or Flux Kontext would keep only its shape
        if seconds := self.seconds or (None if self.asked("num_frames") else base.seconds):
            if self.interface.modality == "image" or self.asked("num_frames"):
                refuse("seconds", "it is for a video, in place of num_frames")
            steps = max(1, round((seconds * merged.fps - 1) / FRAMES_MULTIPLE))
            merged = merged.replace(num_frames=1 + FRAMES_MULTIPLE * steps)
        merged.check_format(self.interface.modality)
        return merged.replace(seconds=seconds)

    def check_limits(self, limits: Limits, picture: tuple[int, int] | None = None) -> None:
        """A pipeline that is given no size may take its picture's."""
        size = self.known_size or picture or (0, 0)
        if (area := self.count("max_area")) and area != math.prod(size):
            size = (math.isqrt(abs(area)),) * 2
        check_amounts(limits, self.n, self._amounts("steps"), size, self._amounts("frames"))

    def _amounts(self, unit: str) -> Mapping[str, int]:
        return {
            name: value
            for name, value in self.arguments.items()
            if name.endswith(unit) and type(value) is int
        }
