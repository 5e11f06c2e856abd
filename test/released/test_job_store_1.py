"""A job store in format 1 opens, whole, in every release. Never edit job_store_1/."""

import json
import time
from pathlib import Path

import pytest

from test.support import cosmos3
from test.support.job_model import wait_for_job
from test.support.server import Server
from test.support.stored_jobs import copy_store

FIXTURE = Path(__file__).with_name("job_store_1")
JOBS = json.loads((FIXTURE / "listed.json").read_text())  # completed, failed, half done, and queued
CLIP = {"size": "64x48", "num_frames": 5, "num_inference_steps": 40, "guidance_scale": 3}
RENEW = f"UPDATE mstar_jobs SET finished_at = {time.time()} WHERE finished_at IS NOT NULL"  # or they expire


@pytest.fixture(params=["sqlite", "postgresql"])
def results(request, tmp_path):
    return copy_store(FIXTURE, tmp_path, request, RENEW)


def test_its_finished_jobs_are_served_and_the_others_finished(results, tmp_path):
    folder, routes = cosmos3.checkpoint(), [f"/v1/videos/{job['id']}" for job in JOBS]
    with Server(cosmos3.deployment(folder, results=results), tmp_path) as server:
        for route, picture in (routes[2], {}), (routes[3], {"image": cosmos3.photo(20, 15)}):
            job = wait_for_job(server, route)
            frames = cosmos3.frames_of(server.http.get(f"{route}/content").content)
            cosmos3.assert_same_pixels(
                frames, cosmos3.reference(folder, job["prompt"], seed=job["seed"], **CLIP, **picture)
            )
        (stored,) = FIXTURE.rglob("*.result")
        assert server.http.get(f"{routes[0]}/content").content == stored.read_bytes()
        listed = server.http.get("/v1/videos?order=asc").json()["data"]
    times, state = {"completed_at", "expires_at"}, {"status", "progress", "restarts"}
    for now, then in zip(listed, JOBS, strict=True):
        kept = then.keys() - times - (set() if then["completed_at"] else state)
        assert {name: now[name] for name in kept} == {name: then[name] for name in kept}
