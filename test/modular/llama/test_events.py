"""The server-sent events of a streamed answer."""

import asyncio
import json

from mstar.models import Output
from mstar.server.text import Completion


def test_no_text_can_break_an_event_into_lines():
    text = "a\n\ndata: b\r\x85\u2028\u2029"

    async def nothing():
        for output in ():
            yield output

    async def lines():
        events = Completion("m", 0, is_chat=False).events(Output("text", text.encode()), nothing(), False)
        return b"".join([event async for event in events]).decode().splitlines()

    first, _, last, _, done, _ = asyncio.run(lines())
    assert json.loads(first.removeprefix("data: "))["choices"][0]["text"] == text
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "stop"
    assert done == "data: [DONE]"
