"""Cosmos3 jobs that go from one server to the next."""

import shutil

from safetensors.torch import load_file, save_file

from mstar.models.checkpoint import Checkpoint
from test.support import cosmos3
from test.support.server import Server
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


def test_a_change_of_any_one_tensor_gives_a_checkpoint_another_fingerprint(tmp_path):
    folder = shutil.copytree(cosmos3.checkpoint(), tmp_path / "copy")
    original = Checkpoint(str(cosmos3.checkpoint())).fingerprint()
    assert Checkpoint(str(folder)).fingerprint() == original
    (file,) = folder.glob("transformer/*.safetensors")
    tensors, seen = {name: each.clone() for name, each in load_file(file).items()}, set()
    for name in tensors:
        save_file(tensors | {name: tensors[name] + 1}, file)
        seen.add(Checkpoint(str(folder)).fingerprint())
    assert len(seen) == len(tensors)
