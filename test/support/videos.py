"""Following a video job through faults."""

import re
import time

from test.support import cosmos3

STEPS = 30
CLIP = {"prompt": "a kite", "seed": 3, "size": "256x160", "num_frames": 33, "num_inference_steps": STEPS}


class Video:
    """A job whose progress is checked never to fall."""

    def __init__(self, server, clip=CLIP | {"output_format": "npy"}, **fields):
        self.server, self.progress, self.steps_before = server, 0, steps_done(server)
        self.began = time.perf_counter()
        created = server.http.post("/v1/videos", json=clip | fields)
        assert created.status_code == 200, created.text
        self.route = f"/v1/videos/{created.json()['id']}"

    @classmethod
    def of(cls, server, job_id):
        """Follow the first job of a server, which some client has made."""
        video = cls.__new__(cls)
        video.server, video.progress, video.steps_before, video.route = server, 0, 0, f"/v1/videos/{job_id}"
        return video

    def wait_for(self, progress):
        def has_reached():
            self.job = self.server.http.get(self.route).json()
            assert self.job["progress"] >= self.progress and not self.job["error"], self.job
            self.progress = self.job["progress"]
            return self.progress >= progress

        self.server.wait_for(has_reached, f"{progress}% of the video")

    def frames(self):
        self.wait_for(100)
        self.steps = steps_done(self.server) - self.steps_before
        return cosmos3.frames_of(self.server.http.get(f"{self.route}/content").content)


def steps_done(server):
    """Of a stock pipeline, one more than the calls of its denoiser."""
    counted = re.search(
        r'step_seconds_count{step="(?:dit.denoise|pipeline.advance)"} (\S+)', server.http.get("/metrics").text
    )
    return float(counted[1]) if counted else 0
