"""A model for tests of jobs. Its "video" is JSON that says how it came about."""

import asyncio
import json
import os
import signal
from pathlib import Path

from mstar.models import Model, Output, Request
from test.support.sized import Sized


class Counter(Sized, Model):
    """`stop_at` waits before that step until the file `until` exists. `kills_server_at` does what it says."""

    nodes = {"core": "test.support.probe_nodes:Core"}  # noqa: RUF012
    modalities = frozenset({"video", "image"})

    def accept(self, request):
        return {"steps": 4, **self.config.request_defaults, **request.params, "seed": request.seed}

    def result_options(self):
        return {"style": self.config.model_kwargs.get("style")}

    def canary(self):
        return Request("image", "canary", {"steps": 1})

    async def run(self, session, job):
        if Path(self.config.model_kwargs.get("fails_while", "/nonexistent")).exists():  # noqa: ASYNC240
            raise RuntimeError("this server is broken")
        start = session.load_snapshot() or 0
        for index in range(start, job["steps"]):
            while index == job.get("stop_at") and not Path(job["until"]).exists():  # noqa: ASYNC110, ASYNC240
                await asyncio.sleep(0.01)
            if index == job.get("kills_server_at"):
                os.kill(os.getpid(), signal.SIGKILL)
            await session.call("core", "add", value=0, index=index, params=job)
            await session.save_snapshot(index + 1, (index + 1) / job["steps"])
        answer = {"steps": job["steps"], "seed": job["seed"], "resumed_at": start, "server": os.getpid()}
        session.emit(Output("video", json.dumps(answer).encode().ljust(job.get("bytes", 0))))


def deployment(folder, database=None, **fields):
    return {
        "model": "test.support.job_model:Counter",
        "device": "cpu",
        "node_groups": [{"node_names": ["core"], "ranks": [0]}],
        "heartbeat_timeout_s": 2,
        "results": {"folder": str(folder), "database": database},
        **fields,
    }


def create(server, **params):
    """The job's route."""
    reply = server.http.post("/v1/videos", json={"prompt": "x", **params})
    assert reply.status_code == 200, reply.text
    return f"/v1/videos/{reply.json()['id']}"


def wait_for_job(server, route, progress=None):
    """Until it has ended, or has got to `progress`."""

    def is_there():
        job = server.http.get(route).json()
        return "status" in job and (job["completed_at"] or job["progress"] == progress) and job

    return server.wait_for(is_there, f"{route} to get to {progress or 'its end'}")


def answer(server, route):
    assert (job := wait_for_job(server, route))["status"] == "completed", job
    return server.http.get(f"{route}/content").json()


def files(folder):
    return sorted(each.suffix for each in Path(folder).rglob("video_*"))
