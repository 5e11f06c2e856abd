"""The types of OpenAI's text fields, which any model's `accept` may rely on. It checks the values itself."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from mstar.models import Refused


class ContentPart(msgspec.Struct, gc=False):
    type: str
    text: str | None = None

    def __post_init__(self) -> None:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs a string as its 'text'")


class Message(msgspec.Struct, gc=False):
    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None


TYPES: dict[str, Any] = {
    "messages": list[Message],
    "prompt_token_ids": list[int],
    "stop": str | list[str],
    "stop_token_ids": list[int],
    "logprobs": bool | int,
    "tools": list[dict[str, Any]],
    "tool_choice": str | dict[str, Any],
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), int),
    **dict.fromkeys(("n", "best_of", "top_k", "top_logprobs"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    "logit_bias": dict[str, Any] | Annotated[list[Any], msgspec.Meta(max_length=0)],  # PHP's empty mapping
    **dict.fromkeys(("response_format", "chat_template_kwargs"), dict[str, Any]),
    **dict.fromkeys(("echo", "raw", "ignore_eos"), bool),
}


def check_text_fields(params: Mapping[str, Any]) -> None:
    for name in filter(params.__contains__, TYPES):
        try:
            msgspec.convert(params[name], TYPES[name])
        except msgspec.ValidationError as error:
            fault, _, place = str(error).partition(" - at `$")
            path = name + place.removesuffix("`")
            raise Refused(f"{path}: {fault[0].lower()}{fault[1:]}", path) from None
    if params.get("messages") == []:
        raise Refused("messages: there should be at least one", "messages")
