"""`Defaults`: the family's recipe, with the operator's `request_defaults` laid over it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from mstar.config import ConfigError, Limits
from mstar.models.diffusion.limits import check_limits
from mstar.models.diffusion.media_request import FORMATS
from mstar.models.diffusion.request import DiffusionRequest
from mstar.refusal import Refused

R = TypeVar("R", bound=DiffusionRequest)


class Defaults(Generic[R]):
    """A request has three layers: what it asks for, its kind's section, and the top of `request_defaults`."""

    def __init__(
        self,
        request_type: type[R],
        recipe: Callable[[R, R, R], R],
        given: Mapping[str, Any],
        limits: Limits,
        size_multiple: int,
    ) -> None:
        self._type, self._recipe, self._limits, self._multiple = request_type, recipe, limits, size_multiple
        self._layers: dict[str, tuple[R, R]] = {}
        top = {name: value for name, value in given.items() if name not in request_type.kinds}
        where = ""
        try:
            self._parse(top, "video")
            for kind, unfit in request_type.kinds.items():
                where, section = f"{kind}.", given.get(kind) or {}
                if not isinstance(section, dict):
                    raise ConfigError(
                        f"request_defaults.{kind}: it holds the defaults of one kind, as a mapping"
                    )
                fits = {name: value for name, value in top.items() if name not in unfit}
                if top.get("output_format") not in FORMATS.get(kind, FORMATS["video"]):
                    fits.pop("output_format", None)
                self._layers[kind] = self._parse(section, kind), self._parse(fits, "video")
                self.of(kind)  # which checks it
        except Refused as refusal:
            raise ConfigError(f"request_defaults.{where}{refusal.message}") from None

    def __iter__(self) -> Iterator[R]:
        return map(self.of, self._layers)

    def of(self, kind: str) -> R:
        """Return what a request of that kind gets if it asks for nothing."""
        return self.fill(self._type.parse({}, [kind]))

    def fill(self, asked: R) -> R:
        section, top = self._layers[asked.kind]
        request = section.over(top.over(self._recipe(asked, section, top)))
        request.check_medium()
        (request := asked.over(request)).check_medium()
        return request

    def names(self, kind: str, *fields: str) -> bool:
        """Whether the operator has set one of the fields."""
        return any(layer.asked(field) for layer in self._layers[kind] for field in fields)

    def _parse(self, fields: Mapping[str, Any], kind: str) -> R:
        layer = self._type.parse_defaults(fields, kind)
        layer.check_as_default()
        layer.check_asked(self._multiple)
        # Only the operator's values must fit the limits. If a recipe's do not, requests ask for less.
        check_limits(layer.over(self._type(width=1, height=1, num_inference_steps=1)), self._limits)
        return layer
