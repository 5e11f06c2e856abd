"""`Params`: the fields of a text request. Any other asks for nothing, or is refused by name."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from mstar.config.errors import did_you_mean
from mstar.models import Refused
from mstar.models.llama.messages import Message, check_field_count
from mstar.models.llama.neutral import IGNORED, NEUTRAL, OF_THE_PENALTY, require_neutral

REPLY_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")  # the first that is given holds
NO_LIMIT = sys.maxsize
SAMPLING_FIELDS = {"repetition_penalty", "temperature", "min_p", "top_k", "top_p"}
DESCRIPTIONS = {  # of the fields that `/docs` and the page show
    "temperature": "0 takes the likeliest token, and higher values vary more.",
    "top_p": "Sample among the likeliest tokens that make up this share.",
    "top_k": "Sample among this many tokens, or with 0 among all.",
    "min_p": "Leave out tokens below this share of the likeliest one's probability.",
    "repetition_penalty": "Above 1, tokens that have come before are less likely.",
    "max_tokens": "The longest reply.",
    "stop_token_ids": "Further tokens that end the reply.",
    "ignore_eos": "Go on past the end of the reply.",
}
PROMPT_FIELDS = ("messages", "prompt_token_ids")
MOST_MESSAGES = 10_000
ROUTE_FIELDS = ("model", "prompt", "seed", "stream", "stream_options")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class TemplateVariables(Strict):
    enable_thinking: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_known_fields(cls, data: Any) -> Any:
        # extra="forbid" would list every unknown field, and hold the GIL for as long as that takes.
        for name, value in data.items() if isinstance(data, dict) else ():
            if name not in cls.model_fields and value is not None:
                raise ValueError(f"the field {name[:80]!r} is not served")
        return data


class Params(Strict):
    messages: list[Message] | None = Field(None, min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    prompt_token_ids: list[int] | None = Field(None, fail_fast=True)
    raw: bool = False
    """Continue the prompt as it is, and do not put it in the chat template."""
    chat_template_kwargs: TemplateVariables = TemplateVariables()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning_effort: Literal["none"] | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    stop_token_ids: list[int] = Field([], max_length=256, fail_fast=True)
    ignore_eos: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _few_kinds_of_field(cls, messages: Any) -> Any:
        if isinstance(messages, list) and len(messages) <= MOST_MESSAGES:
            check_field_count(messages)
        return messages

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        return [each for each in stop if each != ""] if isinstance(stop, list) else stop

    @classmethod
    def parse(cls, params: Mapping[str, Any]) -> "Params":
        served = {}
        for name, value in params.items():
            if value is None:
                continue
            if name in REPLY_LIMITS and value == -1:  # llama.cpp's word for no limit
                served[name] = NO_LIMIT
            elif name == "reasoning_effort" and value != "none":
                require_neutral(name, value, ["none"])
            elif name in cls.model_fields:
                served[name] = value
            elif name == "add_special_tokens":  # a raw prompt gets them, and a template writes its own
                require_neutral(name, value, [params.get("raw") is True])
            elif name in NEUTRAL:
                require_neutral(name, value, NEUTRAL[name])
            elif name in OF_THE_PENALTY and params.get("repetition_penalty") not in (None, 1):
                require_neutral(name, value, OF_THE_PENALTY[name])
            elif name in ROUTE_FIELDS:
                raise Refused(f"{name} is a field of the route, and not of the model", name)
            elif name not in IGNORED:
                hint = did_you_mean(name, [*cls.model_fields, *NEUTRAL, *IGNORED, *ROUTE_FIELDS])
                raise Refused(
                    f"there is no parameter {name[:80]!r}{hint}", name[:80], code="unknown_parameter"
                )
        try:
            return cls.model_validate(served)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])[1:]
            raise Refused(f"{path}: {first['msg'].removeprefix('Value error, ')}", path) from None

    @property
    def reply_limit(self) -> int | None:
        return next(filter(None, (getattr(self, name) for name in REPLY_LIMITS)), None)

    @property
    def template_variables(self) -> dict[str, object]:
        effort = {"enable_thinking": False} if self.reasoning_effort else {}
        return effort | self.chat_template_kwargs.model_dump(exclude_none=True)
