"""Sending a job's file, with errors in OpenAI's shape."""

import errno
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from mstar.refusal import Refused

log = logging.getLogger("mstar.jobs")


class Download(FileResponse):
    """The file is opened before the reply begins, so deleting it later does the reply no harm."""

    def __init__(self, path: Path, on_fetched: Callable[[], Awaitable[object]], **options: Any) -> None:
        """`on_fetched` is awaited if one reply carries the whole file. Starlette stops at a hang-up."""
        super().__init__(path, **options)
        self._on_fetched = on_fetched

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun, is_whole, left = False, False, int(self.headers["content-length"])

        async def send_unless_refused(message: Message) -> None:
            nonlocal has_begun, is_whole, left
            if message.get("status") in (400, 416):  # Starlette's, in plain text
                size = self.headers["content-length"]
                why = f"the Range header names no part of the file's {size} bytes"
                raise HTTPException(416, why, {"Content-Range": f"bytes */{size}"})
            has_begun, left = True, left - len(message.get("body", b""))
            if left == 0 and not is_whole:  # before the last piece, so that its client finds the room made
                is_whole = True
                await self._on_fetched()
            await send(message)

        try:
            await super().__call__(scope, receive, send_unless_refused)
        except (RuntimeError, OSError) as error:  # Starlette makes the first of a missing file
            if has_begun:
                raise
            if isinstance(error, OSError) and error.errno != errno.ESTALE:  # which is how NFS says "deleted"
                log.error("results.folder failed: %s", error)
                raise Refused(
                    "results.folder is away for now", status=503, code="store_unavailable", retry=True
                ) from None
            raise Refused(
                "the video has just been deleted", "video_id", status=404, code="video_not_found"
            ) from None
