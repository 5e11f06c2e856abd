"""Wan and stock pipelines on real servers, and a checkpoint served by its name."""

import base64
import os

import pytest

from mstar.client import MStarClient
from test.support import hub, pipelines
from test.support.cosmos3 import assert_same_pixels, encoded, frames_of, photo
from test.support.server import Server
from test.support.videos import Video

DDPM = "google/ddpm-cifar10-32"


def image_of(reply):
    assert reply.status_code == 200, reply.text
    return frames_of(base64.b64decode(reply.json()["data"][0]["b64_json"]))


def test_real_weights_by_name_outlive_their_rank_with_the_stock_pipelines_pixels(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(DDPM, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the hub did not give {DDPM}: {error}")
    fields = {"seed": 6, "num_inference_steps": 30}
    with Server(DDPM, tmp_path) as server:
        assert "model: diffusers" in server.log and server.status()["modalities"] == ["image"]
        (job := Video(server, fields)).wait_for(50)
        server.rank(0).kill()
        frames = job.frames()
        assert (job.job["restarts"], job.job["size"], job.steps <= 30 + 2) == (1, "32x32", True)
    assert_same_pixels(frames, pipelines.reference(pipelines.stock(folder), **fields))


def test_a_wan_job_goes_on_after_a_kill_and_on_another_mesh(tmp_path):
    folder, results = pipelines.checkpoint("wan_experts_image"), {"folder": str(tmp_path / "results")}
    first, last = photo(), photo(50, 80)
    fields = {"seed": 2, "size": "176x112", "num_frames": 17, "num_inference_steps": 40, "guidance_scale": 3}
    with Server(pipelines.deployment(folder, "wan", sp=2, results=results), tmp_path) as server:
        client = MStarClient(server.url)
        made = client.create_video(
            "a kite", image=encoded(first), last_image=encoded(last), output_format="npy", **fields
        )
        job = Video.of(server, made["id"])
        job.wait_for(10)  # with the first expert
        server.rank(1).kill()
        job.wait_for(45)
        server.process.terminate()
        assert server.wait_exit() == 0
    with Server(folder, tmp_path, f"--set=results.folder={results['folder']}") as job.server:
        assert "model: wan" in job.server.log
        frames = job.frames()
        assert job.steps <= 20
    assert_same_pixels(
        frames, pipelines.reference(pipelines.stock(folder), "a kite", image=first, last_image=last, **fields)
    )


def test_a_stuck_rank_of_a_stock_pipeline_is_named_and_its_job_goes_on_on_another_server(tmp_path):
    folder, stuck = pipelines.checkpoint("flux"), tmp_path / "stuck"
    fields = {
        "prompt": "a kite",
        "seed": 1,
        "size": "272x256",
        "num_inference_steps": 120,
        "max_sequence_length": 64,
    }
    common = {
        "model": "test.support.stuck_pipeline:StuckPipeline",
        "results": {"folder": str(tmp_path / "results")},
    }
    env = {"STUCK_FILE": str(stuck)}
    with Server(pipelines.deployment(folder, sp=2, step_timeout_s=4, **common), tmp_path, env=env) as server:
        (job := Video(server, fields)).wait_for(5)
        stuck.touch()
        fault = server.wait_for(lambda: server.status()["last_fault"], "the fault")
        assert fault["ranks"] == [1] and "hang_once_if_told" in server.log
        job.wait_for(50)
        server.process.terminate()
        assert server.wait_exit() == 0
    with Server(pipelines.deployment(folder, **common), tmp_path, env=env) as job.server:
        frames = job.frames()
        assert job.steps <= 62 and "is not what it was" not in job.server.log
    assert_same_pixels(frames, pipelines.reference(pipelines.stock(folder), **fields))


def test_a_pipeline_that_edits_comes_from_a_hub_with_only_the_files_that_it_reads(tmp_path):
    folder = pipelines.edited("stable_diffusion_from_image", tmp_path / "repository", {})
    for name in (
        "whole.safetensors",
        "unet/diffusion_pytorch_model.bin",
        "unet/diffusion_pytorch_model.fp16.safetensors",
    ):
        (folder / name).write_bytes(b"not wanted")
    fields, picture = {"prompt": "a kite", "seed": 1, "num_inference_steps": 5}, photo(64, 48)
    with (
        hub.serving(folder) as source,
        Server(hub.REPO, tmp_path, env=source.environment(tmp_path)) as server,
    ):
        reply = server.http.post("/v1/images/edits", data=fields, files={"image": encoded(picture)})
        assert server.http.post("/v1/videos/generations", json=fields).json()["error"]["param"] == "model"
        assert not [name for name in source.downloads if source.files.get(name) == b"not wanted"]
    expected = pipelines.reference(
        pipelines.stock(pipelines.checkpoint("stable_diffusion_from_image")), image=picture, **fields
    )
    assert_same_pixels(image_of(reply), expected)
