"""Job stores in formats 2 and 3 open, whole, in every release. Never edit their folders."""

import json
import time
from pathlib import Path

import pytest

from mstar.checkpoint.locate import Checkpoint
from mstar.models.cosmos3.architecture import SMALL_FILES
from test.support import controls, cosmos3
from test.support.job_model import wait_for_job
from test.support.server import Server
from test.support.stored_jobs import copy_store

SECOND, THIRD = (Path(__file__).with_name(f"job_store_{number}") for number in (2, 3))
CLIP = {"size": "64x48", "num_frames": 5, "num_inference_steps": 4}


def listed_in(fixture):
    return json.loads((fixture / "listed.json").read_text())


@pytest.fixture(params=["sqlite", "postgresql"])
def results(request, tmp_path, fixture):
    """The tiny checkpoint's files name the diffusers that built them, so the jobs get its present digest."""
    then, now = (
        listed_in(fixture)[0]["checkpoint"]["digest"],
        Checkpoint(str(cosmos3.checkpoint())).digest(SMALL_FILES),
    )
    renew = f"UPDATE mstar_jobs SET identity = replace(identity, '{then}', '{now}');"
    renew += f"UPDATE mstar_jobs SET fetched_at = {time.time()} WHERE fetched_at IS NOT NULL"
    return copy_store(fixture, tmp_path, request, renew)


@pytest.mark.parametrize("fixture", [THIRD], ids=["format 3"])
def test_an_image_is_served_and_a_control_video_finished(results, tmp_path, fixture):
    image, video = listed_in(fixture)
    with Server(cosmos3.deployment(cosmos3.checkpoint(), results=results), tmp_path) as server:
        assert server.http.get(f"/v1/videos/{image['id']}").json() == image
        job = wait_for_job(server, route := f"/v1/videos/{video['id']}")
        frames = cosmos3.frames_of(server.http.get(f"{route}/content").content)
    assert (job["priority"], job["settings"]) == (10, video["settings"])
    fields = {"num_inference_steps": 3, "control_guidance": 2, "num_video_frames_per_chunk": 5}
    cosmos3.assert_same_pixels(frames, controls.reference("a kite", 1, 7, ["depth"], **fields))


@pytest.mark.parametrize("fixture", [SECOND], ids=["format 2"])
def test_its_finished_jobs_are_served_and_the_others_finished(results, tmp_path, fixture):
    """They are one that is fetched, one that is not, and one queued for each recipe."""
    folder, jobs = (
        cosmos3.checkpoint(),
        [each | {"priority": 0, "settings": None} for each in listed_in(fixture)],
    )
    with Server(cosmos3.deployment(folder, results=results), tmp_path) as server:
        fetched, kept, *_ = server.http.get("/v1/videos?order=asc").json()["data"]
        assert (fetched | {"expires_at": jobs[0]["expires_at"]}, kept) == (jobs[0], jobs[1])
        body = {"prompt": "a kite", **CLIP, "seed": 1, "metadata": {"row": "1"}}
        assert (
            server.http.post("/v1/videos", json=body, headers={"Idempotency-Key": "first"}).json() == fetched
        )
        (stored,) = fixture.rglob(f"{kept['id']}.*.result")
        assert server.http.get(f"/v1/videos/{kept['id']}/content").content == stored.read_bytes()
        for job, fields in (jobs[2], {"recipe": "nvidia", "image": cosmos3.photo(20, 15)}), (jobs[3], {}):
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
