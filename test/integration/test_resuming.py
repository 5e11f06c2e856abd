"""Cosmos3 videos that outlive ranks, a host and edits of the mesh."""

import base64
import io
import json
import os
import signal

import numpy as np
import pytest
from PIL import Image

from test.support import cosmos3
from test.support.ranks import free_port
from test.support.server import Server
from test.support.videos import CLIP, STEPS, Video, steps_done


def meshes(server):
    return [(each["nodes"][0], each["ranks"]) for each in server.status()["instances"]]


def write(path, config):
    """As Kubernetes updates a ConfigMap: a link is swapped."""
    version = path.with_name(os.urandom(4).hex())
    version.write_text(config if isinstance(config, str) else json.dumps(config))
    path.with_name("next").symlink_to(version)
    path.with_name("next").replace(path)


def edit(server, path, config):
    """The outcome, from `/status`."""
    before = server.status()["config"]
    write(path, config)
    return server.wait_for(
        lambda: (now := server.status()["config"]) != before and now["state"] != "applying" and now,
        "the edit",
    )


@pytest.fixture(scope="module")
def config():
    return cosmos3.deployment(cosmos3.checkpoint(), 1, 2, max_restarts=100)


@pytest.fixture(scope="module")
def file(tmp_path_factory, config):
    write(path := tmp_path_factory.mktemp("config") / "deployment.json", config)
    return path


@pytest.fixture(scope="module")
def temp(tmp_path_factory):
    return tmp_path_factory.mktemp("t")


@pytest.fixture(scope="module")
def server(file, temp):
    with Server(file, file.parent, "--watch-config", env={"TMPDIR": str(temp)}) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    return Video(server).frames()


def test_a_kill_at_80_percent_costs_at_most_two_steps(server, undisturbed):
    video = Video(server)
    video.wait_for(72)
    os.kill(server.pids()[1], signal.SIGKILL)
    assert np.array_equal(video.frames(), undisturbed)
    assert (video.job["restarts"], video.steps <= STEPS + 1) == (1, True)  # the one in flight never finished


def test_a_video_survives_many_faults_and_its_decoding_redoes_no_denoising(server, undisturbed):
    video = Video(server)
    for progress in (10, 20, 30, 40, 50, 60, 91):
        video.wait_for(progress)
        steps, generation = steps_done(server), server.health()["generation"]
        os.kill(server.pids()[0], signal.SIGKILL)
        server.wait_healthy(generation + 1)
    assert np.array_equal(video.frames(), undisturbed)
    assert (video.job["restarts"], steps_done(server)) == (7, steps)


def test_no_snapshot_outlasts_its_request(server, temp):
    server.wait_healthy()
    video = Video(server)
    video.wait_for(20)
    assert 1 <= len(list(temp.glob("*/objects/*"))) <= 4
    server.http.delete(video.route)
    server.wait_for(lambda: not list(temp.glob("*/objects/*")), "the objects to go", 10)


def test_limits_and_defaults_change_with_no_restart(server, file, config):
    server.wait_healthy()
    pids = server.pids()
    edited = config | {
        "limits": {"max_steps": 2},
        "request_defaults": {"size": "48x32", "num_inference_steps": 2},
    }
    assert edit(server, file, edited)["state"] == "applied"
    image = server.http.post("/v1/images/generations", json={"prompt": "a kite"})
    assert Image.open(io.BytesIO(base64.b64decode(image.json()["data"][0]["b64_json"]))).size == (48, 32)
    assert "max_steps" in server.http.post("/v1/videos", json=CLIP).json()["error"]["message"]
    assert edit(server, file, config)["state"] == "applied"
    assert server.pids() == pids


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("node_groups: [", "deployment.json:"),
        ({"dtype": "bfloat16"}, "dtype: this cannot change while serving"),
        ({"request_defaults": {"size": "large"}}, "request_defaults"),
        (cosmos3.deployment("", 9, 1)["node_groups"], "heads"),
    ],
)
def test_a_bad_edit_is_reported_and_changes_nothing(server, file, config, change, words):
    pids = server.pids()
    change = {"node_groups": change} if isinstance(change, list) else change
    outcome = edit(server, file, change if isinstance(change, str) else config | change)
    assert (outcome["state"], words in outcome["error"], words in server.log) == ("rejected", True, True)
    assert (server.health()["status"], server.pids()) == ("healthy", pids)


def test_an_edit_that_drops_a_node_waits_for_the_work_that_needs_it(server, file, config):
    picture = cosmos3.data_uri(cosmos3.encoded(cosmos3.photo()))
    ahead, behind = Video(server), Video(server, image=picture, num_inference_steps=2)
    groups = [
        group | {"node_names": names}
        for group in config["node_groups"]
        if (names := [name for name in group["node_names"] if name != "vae_encoder"])
    ]
    write(file, config | {"node_groups": groups})
    server.wait_for_log("the edit waits for accepted requests")
    assert server.http.post("/v1/videos", json=CLIP | {"image": picture}).status_code == 503
    server.wait_for(lambda: server.status()["config"]["state"] == "applied", "the edit")
    assert ahead.frames().shape == behind.frames().shape
    assert server.http.post("/v1/videos", json=CLIP | {"image": picture}).status_code == 400
    assert edit(server, file, config)["state"] == "applied"


def test_a_video_is_carried_over_to_a_larger_mesh(server, file, config, undisturbed):
    video = Video(server)
    video.wait_for(5)
    larger = config | {"node_groups": cosmos3.deployment("", 3, 1)["node_groups"]}
    assert edit(server, file, larger)["state"] == "applied"
    cosmos3.assert_same_pixels(video.frames(), undisturbed)
    assert (video.job["restarts"], video.steps) == (1, STEPS)
    assert (server.health()["world_size"], meshes(server)[0]) == (3, ("dit", [0, 1, 2]))


def test_halves_and_a_shared_decode_resume_with_the_step_caches_decisions(server, file, config):
    cached = Video(server, step_cache=True).frames()
    groups = [
        {"node_names": ["dit"], "ranks": [0, 1], "cfg_size": 2},
        {"node_names": ["vae_decoder"], "ranks": [1, 0], "sp_size": 2},
        {"node_names": ["vae_encoder"], "ranks": [0]},
    ]
    assert edit(server, file, config | {"node_groups": groups})["state"] == "applied"
    assert [each["cfg_size"] for each in server.status()["instances"]] == [2, 1, 1]
    video = Video(server, step_cache=True)
    for progress, rank in ((40, 1), (91, 0)):
        video.wait_for(progress)
        os.kill(server.pids()[rank], signal.SIGKILL)
    cosmos3.assert_same_pixels(video.frames(), cached)
    assert video.job["restarts"] >= 1 and video.steps <= STEPS + 1


def test_a_new_mesh_waits_until_weights_that_are_not_kept_are_as_they_were(tmp_path):
    folder, file = cosmos3.edited_checkpoint(tmp_path / "model", {}), tmp_path / "deployment.json"
    write(file, config := cosmos3.deployment(folder, keep_weights=False))
    with Server(file, tmp_path, "--watch-config") as server:
        (weights,), pids = folder.glob("transformer/*.safetensors"), server.pids()
        weights.rename(tmp_path / "aside")
        outcome = edit(server, file, config | {"node_groups": cosmos3.deployment("", 2)["node_groups"]})
        assert (weights.name in outcome["error"], server.pids()) == (True, pids)
        (tmp_path / "aside").rename(weights)
        file.touch()
        server.wait_for(lambda: server.status()["config"]["state"] == "applied", "the second try")
        assert server.health()["world_size"] == 2


def test_a_video_goes_on_without_the_host_that_made_its_snapshots_and_grows_back(undisturbed, tmp_path):
    dit = {"node_names": ["dit"], "ranks": [2, 3, 0, 1], "tp_size": 2, "sp_size": 2, "min_sp_size": 1}
    groups = [dit, {"node_names": ["vae_decoder"], "ranks": [3]}]
    config, port = cosmos3.deployment(cosmos3.checkpoint(), node_groups=groups), free_port()

    def host(index):
        flags = "--nnodes", 2, "--node-rank", index, "--master-addr", "127.0.0.1", "--master-port", port
        return Server(config, tmp_path, *flags, env={"MSTAR_CLUSTER_TOKEN": "a secret"}, healthy=False)

    with host(0) as leader:
        with host(1):
            leader.wait_healthy()
            video = Video(leader)
            video.wait_for(30)
        assert leader.wait_for_health("degraded", "host 1 (rank 2 and rank 3)").status_code == 200
        assert meshes(leader) == [("dit", [0, 1]), ("vae_decoder", [0])]
        cosmos3.assert_same_pixels(video.frames(), undisturbed)
        assert video.steps <= STEPS + 1
        with host(1):
            videos = []
            while leader.health()["status"] != "healthy":  # so that one is running when the mesh grows
                videos.append(Video(leader))
                cosmos3.assert_same_pixels(videos[-1].frames(), undisturbed)
            assert meshes(leader) == [("dit", [2, 3, 0, 1]), ("vae_decoder", [3])]
            assert {video.steps for video in videos} == {STEPS}
