"""A job's file that goes, or fails, between the look at its row and the reply."""

import asyncio

import pytest

from mstar.models import Refused
from mstar.server.download import Download


def fetch(path, stat, on_start=lambda: None):
    sent = []

    async def send(message):
        if "status" in message:
            on_start()
        sent.append(message.get("body", b""))

    scope = {"type": "http", "method": "GET", "headers": []}
    asyncio.run(Download(path, lambda: asyncio.sleep(0), stat_result=stat)(scope, asyncio.Event().wait, send))
    return b"".join(sent)


def test_a_download_that_races_a_delete_is_whole_or_a_404_and_a_broken_folder_is_a_503(tmp_path):
    (path := tmp_path / "video").write_bytes(data := bytes(200_000))
    stat = path.stat()
    assert fetch(path, stat, path.unlink) == data
    with pytest.raises(Refused) as deleted:
        fetch(path, stat)
    path.symlink_to(path)
    with pytest.raises(Refused) as broken:
        fetch(path, stat)
    assert (deleted.value.status, broken.value.status) == (404, 503)
