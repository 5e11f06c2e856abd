"""The guides' commands and programs, run in order as they are written, but for the server's port."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mstar.cli.serve import DEFAULT_CONFIG
from test.support import docs
from test.support.server import ROOT, Server, environment

RESULTS = {
    "getting-started": ["circle.mp4", "square.png", "square.mp4", "killed.mp4"],
    "make-a-data-set": ["shapes/first.mp4", "shapes/still.png", "looks/day.mp4", "looks/night.mp4"],
    "drive-a-robot": ["tiny/model_index.json"],
}


@pytest.mark.parametrize("guide", RESULTS)
def test_it_works_as_it_is_written(guide, tmp_path):
    settings, port = (
        {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"},
        "8000",
    )
    with contextlib.ExitStack() as servers:
        for language, code, may_run in docs.blocks(ROOT / f"docs/{guide}.md"):
            if not may_run:
                continue
            code, *serving = re.split(r"^mstar serve", code.replace("8000", port), flags=re.MULTILINE)
            command = [sys.executable] if language == "python" else ["bash", "-e"]
            done = subprocess.run(
                [*command, "-c", code],
                cwd=tmp_path,
                env=environment(settings),
                capture_output=True,
                timeout=200,
            )
            assert done.returncode == 0, f"{code}\n{done.stderr.decode()}"
            for line in serving:
                config, *flags = shlex.split(line) or [DEFAULT_CONFIG]
                server = servers.enter_context(Server(config, tmp_path, *flags, cwd=tmp_path))
                settings["MSTAR_URL"], port = server.url, str(server.http.base_url.port)
    assert [name for name in RESULTS[guide] if not (tmp_path / name).exists()] == []
