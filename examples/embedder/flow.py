"""A vector for each line of a text. This half runs in the HTTP process, and imports no torch."""

import json
from typing import ClassVar

from mstar.models import Model, Output, Refused, Request, Session


class Embedder(Model[list[str]]):
    nodes: ClassVar = {"encoder": "examples.embedder.node:Encoder"}

    def accept(self, request: Request) -> list[str]:
        lines = request.prompt.splitlines()
        if not lines or not all(0 < len(line) <= 1000 for line in lines):
            raise Refused("send one or more lines of 1 to 1000 characters", "prompt")
        return lines

    def canary(self) -> Request:
        return Request("text", "a")

    async def run(self, session: Session, job: list[str]) -> None:
        for line in job:
            vector = await session.call("encoder", "embed", data=line.encode(errors="replace"))
            session.emit(Output("text", f"{json.dumps(vector, allow_nan=False)}\n".encode()))
