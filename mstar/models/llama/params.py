"""`Params`: the fields of a text request. Each of OpenAI's is supported, or refused by name."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from mstar.config.errors import did_you_mean
from mstar.models import Refused

# Unsupported fields, with the no-op values that are accepted all the same.
NEUTRAL: dict[str, list[object]] = {
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "moderation": [],
    "n": [1],
    "prediction": [],
    "presence_penalty": [0],
    "reasoning_effort": [],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
}
# Accepted with any value, since they do not affect the output.
IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "user",
}
ROUTE_FIELDS = ("model", "prompt", "seed", "stream", "stream_options")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _only_known_fields(cls, data: Any) -> Any:
        # extra="forbid" would list every unknown field, and hold the GIL for as long as that takes.
        for name in data if isinstance(data, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"the field {name[:80]!r} is not served")
        return data


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None
    # Clients send an earlier answer back whole, with these left empty.
    refusal: None = None
    annotations: None = None
    audio: None = None
    function_call: None = None
    tool_calls: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            if kind != "text":
                raise ValueError(f"only parts of type 'text' are served, not {kind!r:.40}")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs a string as its 'text'")
        return "\n".join(part["text"] for part in content)

    @field_validator("refusal", "annotations", "audio", "function_call", "tool_calls", mode="before")
    @classmethod
    def _left_empty(cls, value: Any) -> None:
        if value:
            raise ValueError("this is not served; leave it out")

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {**self.model_dump(exclude_none=True), "role": role}


class TemplateVariables(Strict):
    enable_thinking: bool | None = None


class Params(Strict):
    messages: list[Message] | None = Field(None, min_length=1, max_length=10_000, fail_fast=True)
    prompt_token_ids: list[int] | None = Field(None, fail_fast=True)
    raw: bool = False
    """Continue the prompt as it is, and do not put it in the chat template."""
    chat_template_kwargs: TemplateVariables = TemplateVariables()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, params: Mapping[str, Any]) -> "Params":
        served = {}
        for name, value in params.items():
            if name in cls.model_fields:
                served[name] = value
            elif name in NEUTRAL:
                _require_neutral(name, value)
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
        return self.max_completion_tokens or self.max_tokens


def _require_neutral(name: str, value: object) -> None:
    # False equals 0, but `logprobs: 0` asks for something and `logprobs: false` does not.
    if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in NEUTRAL[name]):
        other = "".join(f" or send {json.dumps(each)}" for each in NEUTRAL[name][:1])
        raise Refused(f"{name} is not served: leave it out{other}", name, code="unsupported_parameter")
