"""A job store in format 2 opens, whole, in every release. Never edit job_store_2/."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from mstar.checkpoint.locate import Checkpoint
from mstar.models.cosmos3.architecture import SMALL_FILES
from test.support import cosmos3
from test.support.job_model import wait_for_job
from test.support.server import Server

FIXTURE = Path(__file__).with_name("job_store_2")
JOBS = json.loads(
    (FIXTURE / "listed.json").read_text()
)  # fetched, not fetched, and one queued for each recipe
CLIP = {"size": "64x48", "num_frames": 5, "num_inference_steps": 4}


@pytest.fixture(params=["sqlite", "postgresql"])
def results(request, tmp_path):
    """The tiny checkpoint's files name the diffusers that built them, so the jobs get its present digest."""
    folder, url = shutil.copytree(FIXTURE, tmp_path / "results"), None
    then, now = JOBS[0]["checkpoint"]["digest"], Checkpoint(str(cosmos3.checkpoint())).digest(SMALL_FILES)
    renew = f"UPDATE mstar_jobs SET identity = replace(identity, '{then}', '{now}');"
    renew += f"UPDATE mstar_jobs SET fetched_at = {time.time()} WHERE fetched_at IS NOT NULL"
    if request.param == "sqlite":
        with closing(sqlite3.connect(folder / "mstar-jobs/jobs.sqlite3")) as connection:
            connection.executescript(renew)
    else:
        import psycopg

        with psycopg.connect(url := request.getfixturevalue("postgres").new_database()) as connection:
            connection.execute(
                f"{(FIXTURE / 'postgresql.sql').read_text()}; SET search_path = public; {renew}"
            )
    return {"folder": str(folder), "database": url}


def test_its_finished_jobs_are_served_and_the_others_finished(results, tmp_path):
    folder = cosmos3.checkpoint()
    with Server(cosmos3.deployment(folder, results=results), tmp_path) as server:
        fetched, kept, *_ = server.http.get("/v1/videos?order=asc").json()["data"]
        assert (fetched | {"expires_at": JOBS[0]["expires_at"]}, kept) == (JOBS[0], JOBS[1])
        body = {"prompt": "a kite", **CLIP, "seed": 1, "metadata": {"row": "1"}}
        assert (
            server.http.post("/v1/videos", json=body, headers={"Idempotency-Key": "first"}).json() == fetched
        )
        (stored,) = FIXTURE.rglob(f"{kept['id']}.*.result")
        assert server.http.get(f"/v1/videos/{kept['id']}/content").content == stored.read_bytes()
        for job, fields in (JOBS[2], {"recipe": "nvidia", "image": cosmos3.photo(20, 15)}), (JOBS[3], {}):
            wait_for_job(server, route := f"/v1/videos/{job['id']}")
            cosmos3.assert_same_pixels(
                cosmos3.frames_of(server.http.get(f"{route}/content").content),
                cosmos3.reference(folder, "a kite", seed=job["seed"], **CLIP, **fields),
            )


def test_a_checkpoint_keeps_its_digest(tmp_path):
    """Or every unfinished job would wait for ever after an upgrade."""
    (tmp_path / "transformer").mkdir()
    (tmp_path / "model_index.json").write_text("{}")
    header = b'{"w": {"dtype": "U8", "shape": [200000], "data_offsets": [0, 200000]}}'
    weights = len(header).to_bytes(8, "little") + header + bytes(range(250)) * 800
    (tmp_path / "transformer/model.safetensors").write_bytes(weights)
    assert Checkpoint(str(tmp_path)).digest(SMALL_FILES) == "91f800539aa8569f"
