"""`python -m demo.animation` records docs/recovery.gif: a real page, as a rank is killed under a video."""

import io
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from test.support.server import Server

FILE = Path(__file__).parents[1] / "docs/recovery.gif"
KILLED_AT, SHOWN_S, TIMEOUT_S = 40, 4.5, 120
HIDDEN = "#timeline-card, #jobs-card, #introduction, #try details, #clear, h2 small, .settings"


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("cosmos3_demo", folder) as server,
        sync_playwright() as tool,
    ):
        page = tool.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 920, "height": 700}, bypass_csp=True
        )
        page.goto(server.url)
        page.add_style_tag(content=f"{HIDDEN} {{ display: none }} .outputs video {{ width: 210px }}")
        page.fill("#prompt", "a red circle moves right")
        page.fill("[name=num_inference_steps]", "200")
        page.fill("[name=seed]", "1")
        page.click("#go")
        shots, is_killed, ends_at = [], False, time.monotonic() + TIMEOUT_S
        while (now := time.monotonic()) < ends_at:
            shots.append((now, page.screenshot()))
            jobs = server.http.get("/v1/videos").json()["data"]
            if not is_killed and jobs and jobs[0]["progress"] >= KILLED_AT:
                os.kill(server.pids()[2], signal.SIGKILL)
                is_killed = True
            if page.locator("#answer video").count():
                ends_at = min(ends_at, now + SHOWN_S)
        if (jobs[0]["status"], jobs[0]["restarts"]) != ("completed", 1):
            raise RuntimeError(f"the video was to finish after one restart, but it is {jobs[0]}")
    first, *rest = (Image.open(io.BytesIO(data)).convert("RGB") for _, data in shots)
    durations = [
        1000 * (later - earlier)
        for (earlier, _), (later, _) in zip(shots, [*shots[1:], (now, None)], strict=True)
    ]
    first.save(FILE, save_all=True, append_images=rest, duration=durations, loop=0, optimize=True)


if __name__ == "__main__":
    main()
