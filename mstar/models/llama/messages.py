"""`Message`: a turn of a chat. Clients send an earlier answer back whole, with all that they noted on it."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from mstar.config.errors import did_you_mean

# Fields that would change the prompt, and so must be left empty.
UNSERVED = {
    **dict.fromkeys(("tool_calls", "function_call", "tools"), "tool calls are"),
    **dict.fromkeys(("audio", "images", "videos", "files", "attachments"), "anything but text is"),
    **dict.fromkeys(("prefix", "partial"), "continuing an answer is"),
}
# Taken on any turn. An answer may also have fields that are known to nobody but its client.
BOOKKEEPING = {"cache_control", "created_at", "id", "index", "metadata", "status", "timestamp", "type"}
BOOKKEEPING |= {"createdAt", "updated_at", "updatedAt"}
# Near to other names, and so not to be taken for typos.
BOOKKEEPING_OF_ANSWERS = {"context", "reasoning", "refusal", "tool_call_chunks", "tool_call_id"}
THOUGHT_PARTS = ("reasoning", "redacted_thinking", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")
MOST_FIELDS = 64  # distinct names in all the messages of a request


class Message(BaseModel):
    model_config = ConfigDict(strict=True)

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_bookkeeping(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (role := data.get("role")) in ("tool", "function"):
            raise ValueError(f"tool calls are not served, and so neither is the role {role!r}")
        given = {name: value for name, value in data.items() if value is not None}
        for name, value in given.items():
            if name not in cls.model_fields:
                _check_other_field(name, value, is_answer=role == "assistant")
        if role != "assistant":
            return given
        if isinstance(parts := given.get("content"), list):
            given["content"] = list(_spoken_parts(parts))
        spoken = {"content": given.get("refusal", ""), "reasoning_content": given.get("reasoning")}
        return {name: value if isinstance(value, str) else None for name, value in spoken.items()} | given

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            if kind in ("tool_use", "tool_result"):
                raise ValueError(f"tool calls are not served, and so neither are parts of type {kind!r}")
            if kind not in TEXT_PARTS:
                raise ValueError(f"only parts of type 'text' are served, not {kind!r:.40}")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs a string as its 'text'")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {**self.model_dump(exclude_none=True), "role": role}


def check_field_count(messages: list[Any]) -> None:
    """Each new name is compared with the known ones, which takes time."""
    names: set[str] = set()
    for message in (each for each in messages if isinstance(each, dict)):
        if len(message) <= MOST_FIELDS:
            names.update(message)
        if max(len(names), len(message)) > MOST_FIELDS:
            raise ValueError(f"they have more than {MOST_FIELDS} different fields")


def _spoken_parts(parts: list[Any]) -> Iterator[Any]:
    """Yield what an answer said, which includes a refusal and leaves out its thoughts."""
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in THOUGHT_PARTS:
            yield {"type": "text", "text": part.get("refusal")} if kind == "refusal" else part


def _check_other_field(name: str, value: object, *, is_answer: bool) -> None:
    if name in UNSERVED:
        if value:
            raise ValueError(f"{UNSERVED[name]} not served: leave {name} out")
    elif name not in BOOKKEEPING and not (is_answer and name in BOOKKEEPING_OF_ANSWERS):
        hint = _meant(name[:80])
        is_known = name in BOOKKEEPING_OF_ANSWERS
        if (hint and not is_known) or (value and not is_answer):
            raise ValueError(f"the field {name[:80]!r} is not served{hint}")


@functools.lru_cache(maxsize=1024)
def _meant(name: str) -> str:
    cutoff = 0.9 if name.startswith("reasoning_") else 0.75  # each provider has such fields of its own
    return did_you_mean(name, [*Message.model_fields, "tool_calls", "function_call"], cutoff=cutoff)
