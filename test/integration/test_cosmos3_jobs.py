"""Cosmos3 jobs that go from one server to the next."""

import shutil

import numpy as np
from safetensors.torch import load_file, save_file

from mstar.checkpoint.locate import Checkpoint
from test.support import cosmos3
from test.support.disks import filled, inside, small_disks
from test.support.server import MSTAR, Server
from test.support.videos import CLIP, STEPS, Video, steps_done


def test_a_video_resumes_on_another_mesh_with_other_defaults_and_limits(tmp_path):
    folder, results, picture = cosmos3.checkpoint(), {"folder": str(tmp_path / "results")}, cosmos3.photo()
    first = cosmos3.deployment(folder, 1, 2, results=results, request_defaults={"guidance_scale": 3})
    with Server(first, tmp_path) as server:
        video = Video(server, image=cosmos3.data_uri(cosmos3.encoded(picture)))
        video.wait_for(45)
        server.process.terminate()
        assert server.wait_exit(10) == 0

    changes = {"request_defaults": {"guidance_interval": [500, 900]}, "limits": {"max_steps": 2}}
    with Server(cosmos3.deployment(folder, 2, 1, results=results, **changes), tmp_path) as video.server:
        frames = video.frames()
        assert (video.job["restarts"], steps_done(video.server) <= STEPS / 2) == (1, True)
    cosmos3.assert_same_pixels(frames, cosmos3.reference(folder, **CLIP, guidance_scale=3, image=picture))


def test_a_job_waits_for_a_server_with_its_weights_and_its_sound(tmp_path):
    folder, results = cosmos3.checkpoint(), {"folder": str(tmp_path / "results")}
    tuned = cosmos3.tuned_checkpoint(tmp_path / "tuned")
    muted = cosmos3.deployment(folder, results=results, model_kwargs={"enable_sound": False})

    with Server(cosmos3.deployment(folder, results=results), tmp_path) as server:
        sounding, silent = Video(server, generate_sound=True), Video(server)
        accepted_on = server.http.get(silent.route).json()["checkpoint"]
        assert accepted_on["dtype"] == "float32"
        server.process.terminate()
        server.wait_exit()
    with Server(cosmos3.deployment(tuned, results=results), tmp_path) as server:
        Video(server, num_inference_steps=1).frames()
        job = server.http.get(silent.route).json()
        assert job["status"] == "queued" and job["checkpoint"] == accepted_on
        assert f"{accepted_on['digest']}), and this server has the checkpoint tuned" in job["notice"]
    with Server(muted, tmp_path) as silent.server:
        silent.frames()
        job = silent.server.http.get(sounding.route).json()
        assert not job["error"] and "it needs sound, and on this server" in job["notice"]


def test_a_server_with_a_full_temporary_folder_hands_its_job_back_and_says_so(tmp_path_factory):
    disk = (tmp_path := tmp_path_factory.mktemp("t")) / "d"
    config, command = cosmos3.deployment(cosmos3.checkpoint()), [*small_disks(disk, size="64m"), *MSTAR]
    with Server(config, tmp_path, command=command, env={"TMPDIR": str(disk)}) as server:
        expected, video = Video(server).frames(), Video(server)
        video.wait_for(30)
        with filled(inside(server.process, disk)) as fill_again:
            server.wait_for_log("code=handed_back")
            server.wait_for(lambda: fill_again() or server.health()["status"] == "recovering", "a full disk")
            assert server.wait_for_health("recovering", "TMPDIR").status_code == 503
            assert server.metric("mstar_claims_paused", reason="tmp_full") == 1
            assert "TMPDIR" in server.http.get(video.route).json()["notice"]
        assert np.array_equal(video.frames(), expected)
        assert video.steps < 1.8 * STEPS  # it went on from a snapshot


def test_a_change_of_any_one_tensor_gives_a_checkpoint_another_digest(tmp_path):
    folder = shutil.copytree(cosmos3.checkpoint(), tmp_path / "copy")
    original = Checkpoint(str(cosmos3.checkpoint())).digest(["*.json"])
    assert Checkpoint(str(folder)).digest(["*.json"]) == original
    (file,) = folder.glob("transformer/*.safetensors")
    tensors, seen = {name: each.clone() for name, each in load_file(file).items()}, set()
    for name in tensors:
        save_file(tensors | {name: tensors[name] + 1}, file)
        seen.add(Checkpoint(str(folder)).digest(["*.json"]))
    assert len(seen) == len(tensors)
