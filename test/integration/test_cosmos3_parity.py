"""Through a real server, the pixels are those of the unmodified diffusers pipeline."""

import base64
import functools

import pytest

from test.support import modes
from test.support.cosmos3 import (
    ODD_CLIP,
    assert_same_pixels,
    checkpoint,
    data_uri,
    deployment,
    encoded,
    frames_of,
    photo,
    reference,
)
from test.support.hub import REPO, serving
from test.support.server import Server, config_path, run_mstar
from test.support.transports import assert_server_transport

CASES = [
    ("videos", {"prompt": "A robot arm pours water into a glass, slowly.", "seed": 1, **ODD_CLIP}),
    ("images", {"prompt": "fog", "seed": 2, "size": "32x32", "num_inference_steps": 3}),  # one token
    (
        "videos",
        {"prompt": "a kite", "negative_prompt": "rain", "seed": 3, "fps": 12, "image": True, **ODD_CLIP},
    ),
]


@functools.cache
def expected():
    picture = {"image": photo()}
    return [reference(checkpoint(), **fields | (picture if "image" in fields else {})) for _, fields in CASES]


def assert_matches_diffusers(server, transport="torch"):
    pictures = expected()  # while the server starts
    server.wait_healthy()
    for (route, fields), theirs in zip(CASES, pictures, strict=True):
        body = fields | ({"output_format": "npy"} if route == "videos" else {})
        body |= {"image": data_uri(encoded(photo()))} if "image" in fields else {}
        reply = server.http.post(f"/v1/{route}/generations", json=body)
        assert reply.status_code == 200, reply.text
        [output] = reply.json()["data"]
        assert output["seed"] == fields["seed"]
        assert_same_pixels(frames_of(base64.b64decode(output["b64_json"])), theirs)
    assert_server_transport(server, transport)


def test_one_rank(tmp_path):
    with Server(deployment(checkpoint()), tmp_path, healthy=False) as server:
        assert_matches_diffusers(server, transport=None)


def test_sp2_with_the_vae_inside_the_entry(tmp_path):
    entry = {"node_names": ["dit", "vae_encoder", "vae_decoder"], "ranks": [1, 0], "sp_size": 2}
    with Server(deployment(checkpoint(), node_groups=[entry]), tmp_path, healthy=False) as server:
        assert_matches_diffusers(server)


@pytest.mark.parametrize(("shared_memory", "transport"), [("false", "torch"), ("true", "shared_memory")])
def test_the_production_file_for_tp2_sp2(tmp_path, shared_memory, transport):
    flags = "--device", "cpu", "--checkpoint", checkpoint(), "--set", f"shared_memory={shared_memory}"
    flags += "--set", "request_defaults.recipe=diffusers"
    with Server("cosmos3_nano_tp2_sp2", tmp_path, *flags, healthy=False) as server:
        assert_matches_diffusers(server, transport)


def test_weights_that_cannot_fit_stop_the_start_before_their_download(tmp_path):
    file = config_path(deployment(REPO, device_memory="411MB"), tmp_path)
    with serving(checkpoint()) as hub:
        done = run_mstar("serve", file, "--port", 0, env=hub.environment(tmp_path / "cache"))
    assert done.returncode == 2 and "MB of weights and a margin, but has 411.0 MB" in done.stderr
    assert hub.downloads and not any(name.endswith(".safetensors") for name in hub.downloads)


def test_tp2_from_a_hub_with_the_vae_on_a_rank_of_its_own(tmp_path):
    groups = [
        {"node_names": ["dit"], "ranks": [0, 1], "tp_size": 2},
        {"node_names": ["vae_encoder", "vae_decoder"], "ranks": [2]},
        {"node_names": ["audio_decoder"], "ranks": [1]},
    ]
    config = deployment(REPO, node_groups=groups)
    with serving(checkpoint()) as hub:
        hub.flowing.clear()
        with Server(config, tmp_path, env=hub.environment(tmp_path / "cache"), healthy=False) as server:

            def downloading():
                return [rank for rank in server.status()["ranks"] if rank.get("download")]

            [rank] = server.wait_for(downloading, "a download to show in /status")
            assert rank["phase"] == "downloading" and rank["download"]["total_bytes"] > 10**6
            assert server.http.get("/health").status_code == 503
            hub.flowing.set()
            assert_matches_diffusers(server)
            modes.assert_matches(modes.ask(server, modes.MODES["sound"]), modes.MODES["sound"])
    assert [count for name, count in hub.downloads.items() if name.endswith(".safetensors")] == [1, 1, 1]
