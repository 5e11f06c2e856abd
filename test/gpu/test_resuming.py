"""Kept weights and snapshots, with every rank on one device."""

import json
import os
import shutil
import signal
import time

import numpy as np

from test.support import cosmos3
from test.support.server import Server
from test.support.videos import STEPS, Video


def test_a_video_outlives_a_rank_its_weight_files_and_its_mesh(flags, tmp_path):
    folder = shutil.copytree(cosmos3.checkpoint(), tmp_path / "checkpoint")
    file = tmp_path / "deployment.json"
    file.write_text(json.dumps(cosmos3.deployment(folder, 2, 2, dtype="float32")))
    with Server(file, tmp_path, "--watch-config", *flags) as server:
        undisturbed = Video(server).frames()
        for weights in folder.rglob("*.safetensors"):
            weights.unlink()

        (video := Video(server)).wait_for(20)
        os.kill(server.pids()[3], signal.SIGKILL)
        assert np.array_equal(video.frames(), undisturbed)
        assert (video.job["restarts"], video.steps <= STEPS + 1) == (1, True)

        file.write_text(json.dumps(cosmos3.deployment(folder, 2, 1, dtype="float32")))
        videos, deadline = [], time.monotonic() + 120
        while server.health()["world_size"] != 2:  # so that one is running when the mesh changes
            assert time.monotonic() < deadline, f"waited 120 s for the new mesh:\n{server.log}"
            videos.append(Video(server))
            cosmos3.assert_same_pixels(videos[-1].frames(), undisturbed)
        assert {each.steps for each in videos} == {STEPS}
