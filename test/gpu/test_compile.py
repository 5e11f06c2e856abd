"""`model_kwargs.compile` on a real server, with the real code generator."""

import base64

from test.support import cosmos3
from test.support.server import Server

CLIP = {"prompt": "A robot arm pours water into a glass.", "seed": 1, **cosmos3.ODD_CLIP}
OTHER = {"prompt": "fog", "seed": 2, "size": "96x64", "num_frames": 5, "num_inference_steps": 2}


def assert_matches(server, fields):
    reply = server.http.post("/v1/videos/generations", json=fields | {"output_format": "npy"})
    assert reply.status_code == 200, reply.text
    frames = cosmos3.frames_of(base64.b64decode(reply.json()["data"][0]["b64_json"]))
    cosmos3.assert_same_pixels(frames, cosmos3.reference(cosmos3.checkpoint(), **fields))


def test_one_compilation_serves_all_sizes_and_outlives_a_stuck_rank(device, flags, tmp_path):
    tp = 1 if device == "cpu" else 2  # each rank traces for seconds
    config = cosmos3.deployment(cosmos3.checkpoint(), tp, 2, dtype="float32", step_timeout_s=6)
    config |= {"model": "test.support.stuck_cosmos3:StuckCosmos3", "model_kwargs": {"compile": True}}
    cache, stuck = tmp_path / "cache", tmp_path / "stuck"
    env = {"MSTAR_CACHE_DIR": str(cache), "STUCK_FILE": str(stuck)}

    def libraries():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*.so")}

    with Server(config, tmp_path, *flags, env=env) as server:
        built, first_start = libraries(), server.log
        assert built and "GenerationLayer was compiled" in first_start
        assert_matches(server, CLIP)
        stuck.touch()
        assert_matches(server, OTHER)
        later = server.log.removeprefix(first_start)
        assert "rank 1 has not finished dit.denoise after 6 s; rank 0" in later
        assert later.count("GenerationLayer came from the cache") == 2 * tp
        assert libraries() == built and "uncompiled" not in server.log
