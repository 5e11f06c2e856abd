"""A server that offloads, in FP8 and with an adapter, through a lost rank."""

from mstar.checkpoint.locate import Checkpoint
from mstar.models.cosmos3.architecture import SMALL_FILES
from test.support import cosmos3, tuning
from test.support.server import Server
from test.support.videos import Video

CLIP = {"prompt": "a kite", "seed": 1, "size": "96x64", "num_frames": 9, "num_inference_steps": 40}


def test_it_equals_diffusers_on_the_merged_and_rounded_weights(flags, tmp_path, record_property):
    lora = tuning.random_lora(base := cosmos3.checkpoint())
    adapter = tuning.save_lora(tmp_path / "style.safetensors", lora)
    merged = tuning.merged(base, tmp_path / "merged", transformer=tuning.updates_of(lora))
    expected = cosmos3.reference(tuning.widened(merged, tmp_path / "wide", by_row=True), **CLIP)
    # FP8 products would round the activations too. The stage `kernels` has them.
    keys = {
        "offload": True,
        "quantization": "fp8",
        "adapters": [adapter],
        "model_kwargs": {"fused_kernels": False},
    }
    with Server(cosmos3.deployment(base, 2, dtype="float32", **keys), tmp_path, *flags) as server:
        (job := Video(server, CLIP, output_format="npy")).wait_for(5)
        (tmp_path / "style.safetensors").unlink()
        server.rank(1).kill()
        frames = job.frames()
        record_property("on memory", said := [line for line in server.log.splitlines() if "memory" in line])
    cosmos3.assert_same_pixels(frames, expected)
    assert job.job["restarts"] == 1 and said
    assert job.job["checkpoint"]["digest"] != Checkpoint(str(base)).digest(SMALL_FILES)
