"""A diffusion family from outside the package gets meshes, jobs, resuming and a plan from the framework."""

import logging

import numpy as np
import pytest

from examples.two_experts.nodes import write_checkpoint
from mstar.config import load_config
from mstar.memory.plan import Planner
from mstar.mesh import Layout
from mstar.models import Refused
from test.support import cosmos3
from test.support.cosmos3_ranks import OneRank, generate_on_ranks, video
from test.support.job_model import wait_for_job
from test.support.meta import MetaRank
from test.support.server import ROOT, Server, run_mstar

FILE = ROOT / "examples/two_experts/sp2.yaml"
PICTURE = cosmos3.encoded(cosmos3.photo())
REQUEST = video("a kite", 3, (PICTURE,), size="80x48", guidance_scale_2=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("two_experts"))
    return folder


def deployment(folder, *mesh, **fields):
    fields = cosmos3.deployment(folder, *mesh, model=load_config(FILE).model, **fields) | {
        "request_defaults": {}
    }
    fields["node_groups"][1]["node_names"].append("text_encoder")
    return fields


@pytest.fixture(scope="module")
def alone(folder, tmp_path_factory):
    return OneRank(deployment(folder), tmp_path_factory.mktemp("outputs"))


def test_an_uneven_mesh_and_a_resumed_request_give_the_pixels_of_one_rank(folder, alone):
    (whole,) = alone.run(REQUEST)
    cosmos3.assert_same_pixels(*generate_on_ranks(deployment(folder, 1, 2, 2), [REQUEST]), *whole.frames())
    for snapshot in whole.snapshots[:7:2]:  # on both sides of the experts' boundary
        assert np.array_equal(alone.run(REQUEST, snapshot=snapshot)[0].frames(), whole.frames())


def test_its_own_field_is_checked_and_takes_effect_and_another_familys_is_unknown(alone):
    first, second = (alone.run(video("a kite", guidance_scale_2=each))[0].frames() for each in (2, 5))
    assert not np.array_equal(first, second)
    first, second = (video("a kite", guidance_scale=1, guidance_scale_2=each) for each in (1, 5))
    assert not np.array_equal(alone.run(first)[0].frames(), alone.run(second)[0].frames())
    for name, fault in ("guidance_scale_2", "should be a valid number"), ("recipe", "no such parameter"):
        with pytest.raises(Refused, match=f"{name}: .*{fault}"):
            alone.model.accept(video("a kite", **{name: "x"}))


def test_it_is_measured_once_and_served_within_its_plan(folder, alone, tmp_path, caplog):
    config = load_config(FILE, checkpoint=str(folder), device_memory="600MB")
    with Server(config.model_dump(mode="json", exclude_unset=True), tmp_path) as server:
        body = {"prompt": "a kite", "seed": 3, "image": cosmos3.data_uri(PICTURE), **REQUEST.params}
        route = f"/v1/videos/{server.http.post('/v1/videos', json=body).json()['id']}"
        wait_for_job(server, route)
        frames = cosmos3.frames_of(server.http.get(f"{route}/content").content)
        cosmos3.assert_same_pixels(frames, *alone.run(REQUEST)[0].frames())
        refusal = server.http.post("/v1/videos", json={"prompt": "a kite", "size": "2048x2048"})
        assert refusal.json()["error"]["code"] == "insufficient_memory"
        assert server.log.count("measuring the model") == 1

    flags = "--checkpoint", folder, "--device-memory", "600MB"
    assert "It fits in 600" in run_mstar("plan", FILE, *flags).stdout
    suggested = run_mstar("suggest", config.model, "--checkpoint", folder, "--devices", 2)
    assert "text_encoder" in suggested.stdout, suggested.stderr

    with caplog.at_level(logging.INFO):
        planner = Planner(alone.model, "cpu")
    assert "measuring" not in caplog.text
    request = video("a kite", size="1280x720", num_frames=33, num_inference_steps=3)
    plan = planner.plan(Layout.of(alone.model.config), lambda _: None)
    usage = plan.ranks[0].usage(planner.requests.shape_of(alone.model.accept(request)))
    peaks = MetaRank(alone.model, 0).run(request, until="vae_decoder.start").trace.peak_bytes
    assert usage.lasting["kv"] + usage.phases["activations"] == pytest.approx(peaks["dit.denoise"], rel=0.1)
    assert usage.phases["text_encoder"] > 0
