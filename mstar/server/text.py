"""OpenAI's chat and completions routes, for any model that gives text."""

import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import fastapi
from msgspec import json

from mstar.models import Output, Refused
from mstar.server.docs import documented_body
from mstar.server.errors import error_body
from mstar.server.intake import Intake, TheIntake
from mstar.server.parsing import to_request
from mstar.server.responses import TicketResponse, closing_on_hang_up, json_pieces, wait_for_outputs

router = fastapi.APIRouter(tags=["generation"])

FIELDS = {"max_tokens": 64, "temperature": 1.0, "top_p": 1.0, "seed": 0, "stop": ["\n\n"], "stream": False}
STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")
CHAT_BODY = documented_body(
    "text", messages=[{"role": "user", "content": "What is the capital of France?"}], **FIELDS
)


@router.post("/v1/chat/completions", openapi_extra=CHAT_BODY)
async def complete_chat(http: fastapi.Request, intake: TheIntake) -> fastapi.Response:
    """The assistant's next message. With `stream`, as server-sent events."""
    fields = await intake.read_json()
    if "messages" not in fields:
        raise Refused("messages is required", "messages")
    return await _complete(http, intake, fields, is_chat=True)


@router.post(
    "/v1/completions", openapi_extra=documented_body("text", prompt="The capital of France is", **FIELDS)
)
async def complete_text(http: fastapi.Request, intake: TheIntake) -> fastapi.Response:
    """Continues one prompt, given as text or as token ids."""
    fields = await intake.read_json()
    if "messages" in fields:
        raise Refused("messages go to /v1/chat/completions; this route takes a prompt", "messages")
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise Refused("send one prompt in each request: those that run together are batched", "prompt")
        prompt = prompt[0]
    given = {"prompt": "", "prompt_token_ids": prompt} if isinstance(prompt, list) else {"prompt": prompt}
    return await _complete(http, intake, {"raw": True, **fields, **given}, is_chat=False)


class Completion:
    """The shapes of one answer. A flow's last output says how it ended, if it knows."""

    def __init__(self, model: str, seed: int, is_chat: bool) -> None:
        self._is_chat = is_chat
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model, "seed": seed}
        self._metadata: dict[str, Any] = {}

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        text = "".join(map(self._read, outputs))
        content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        body = self._body("chat.completion", content, self._metadata.get("finish_reason", "stop"))
        return body | {"usage": self._usage()}

    async def events(
        self,
        first: Output | None,
        rest: AsyncIterator[Output],
        with_usage: bool,
        usage_throughout: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        def event(chunk: dict[str, Any]) -> bytes:
            usage = self._usage() if usage_throughout else None
            return _event(chunk | {"usage": usage} if with_usage else chunk)

        if self._is_chat:
            self._metadata.update(first.metadata if first else {})
            yield event(self._chunk("", role="assistant"))
        try:
            output = first
            while output:
                if text := self._read(output):
                    yield event(self._chunk(text))
                output = await anext(rest, None)
        except Refused as error:
            yield _event(error_body(error))
            return
        yield event(self._chunk("", self._metadata.get("finish_reason", "stop")))
        if with_usage:
            yield _event(self._chunk("") | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _read(self, output: Output) -> str:
        self._metadata.update(output.metadata)
        data = output.data if isinstance(output.data, bytes) else output.data.read_bytes()
        return data.decode(errors="replace")

    def _chunk(self, text: str, finish_reason: str | None = None, **delta: str) -> dict[str, Any]:
        if not finish_reason:
            delta["content"] = text
        content = {"delta": delta} if self._is_chat else {"text": text}
        return self._body("chat.completion.chunk", content, finish_reason)

    def _body(self, chat_object: str, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return {
            **self._head,
            "object": chat_object if self._is_chat else "text_completion",
            "choices": [choice],
        }

    def _usage(self) -> dict[str, int] | None:
        counts = {name: self._metadata.get(name) for name in ("prompt_tokens", "completion_tokens")}
        known = {name: count for name, count in counts.items() if count is not None}
        return known | {"total_tokens": sum(known.values())} if known == counts else None


async def _complete(
    http: fastapi.Request, intake: Intake, fields: dict[str, Any], *, is_chat: bool
) -> fastapi.Response:
    is_streamed, with_usage, usage_throughout = _take_streaming(fields)
    ticket = await intake.submit(to_request("text", fields, needs_prompt=not is_chat), stream=is_streamed)
    completion = Completion(http.app.state.model_names.first, ticket.request.seed, is_chat)
    if not is_streamed:
        body = completion.whole(await wait_for_outputs(http, ticket))
        return TicketResponse(ticket, json_pieces(body), "application/json")
    # The headers wait for the first text, so that a failure before it has a status that clients retry on.
    outputs = ticket.stream()
    with closing_on_hang_up(http.receive, ticket):
        first = await anext(outputs, None)
    response = TicketResponse(
        ticket, completion.events(first, outputs, with_usage, usage_throughout), "text/event-stream"
    )
    response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})  # for proxies
    return response


def _take_streaming(fields: dict[str, Any]) -> tuple[bool, bool, bool]:
    """Whether to stream, to end the stream with the usage, and to give the usage so far in every chunk."""
    is_streamed, options = fields.pop("stream", False), fields.pop("stream_options", {})
    if not isinstance(is_streamed, bool):
        raise Refused("stream must be true or false", "stream")
    if not isinstance(options, dict):
        raise Refused("stream_options must be an object", "stream_options")
    for name, value in options.items():
        if name in STREAM_OPTIONS and not isinstance(value, bool | None):
            raise Refused(f"stream_options.{name} must be true or false", "stream_options")
        if name not in STREAM_OPTIONS and value:
            served = " and ".join(STREAM_OPTIONS)
            raise Refused(f"stream_options.{name[:80]} is not served, only {served}", "stream_options")
    return is_streamed, bool(options.get("include_usage")), bool(options.get("continuous_usage_stats"))


def _event(body: dict[str, Any]) -> bytes:
    text = json.encode(body)
    # JSON lets these stand as they are, but clients built on str.splitlines would cut the line there.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"data: " + text + b"\n\n"
