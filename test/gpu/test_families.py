"""Wan and a stock pipeline on meshes, through a lost rank, against diffusers on the CPU."""

import pytest

from test.support import pipelines
from test.support.cosmos3 import assert_same_pixels, data_uri, encoded, photo
from test.support.server import Server
from test.support.videos import Video

COMMON = {"prompt": "a kite", "seed": 1, "num_inference_steps": 40}
CASES = {
    "wan": ("wan_image", {"size": "176x112", "num_frames": 9, "guidance_scale": 3}, {"output_format": "npy"}),
    "diffusers": ("flux", {"size": "272x256", "max_sequence_length": 64}, {}),
}


@pytest.mark.parametrize("model", CASES)
def test_a_job_on_2x2_outlives_a_rank_with_the_pixels_of_diffusers(flags, tmp_path, model, device):
    name, fields, ours = CASES[model]
    folder, picture = pipelines.checkpoint(name), {"image": photo()} if model == "wan" else {}
    uploads = {field: data_uri(encoded(each)) for field, each in picture.items()}
    tp_size = 1 if device == "cpu" else 2  # the suite has that mesh on the CPU
    with Server(pipelines.deployment(folder, model, tp_size, 2, dtype="float32"), tmp_path, *flags) as server:
        (job := Video(server, COMMON | fields | ours | uploads)).wait_for(5)
        server.rank(1).kill()
        frames = job.frames()
        assert job.job["restarts"] == 1 and job.steps <= COMMON["num_inference_steps"] + 2
    assert_same_pixels(frames, pipelines.reference(pipelines.stock(folder), **COMMON, **fields, **picture))
