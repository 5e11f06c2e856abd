"""Control videos, against diffusers' modular pipeline."""

import functools

import numpy as np
import pytest
from diffusers import UniPCMultistepScheduler

from mstar.models import Refused, Request
from test.support import controls, cosmos3
from test.support.cosmos3 import assert_same_pixels, checkpoint, deployment
from test.support.cosmos3_ranks import generate_on_ranks, video

COMMON = {"num_inference_steps": 3}
LONG = {
    "num_video_frames_per_chunk": 9,
    "num_conditional_frames": 5,
    "control_guidance": 1.5,
    "guidance_scale": 3,
}
CASES = {
    "one hint, of a length that is not 4k+1": (7, ["depth"], {}),
    "control guidance alone": (5, ["wsm"], {"guidance_scale": 1, "control_guidance": 3}),
    "two hints, and each guidance in its interval": (
        5,
        ["seg", "edge"],
        {"control_guidance": 2, "control_guidance_interval": [900, 1000], "guidance_interval": [0, 950]},
    ),
    "chunks, of which the last is short": (12, ["depth"], {"num_video_frames_per_chunk": 5}),
    "chunks that overlap by two latent frames": (15, ["edge", "depth"], LONG),
    "chunks that do not overlap": (
        8,
        ["blur"],
        {"num_video_frames_per_chunk": 4, "num_conditional_frames": 0},
    ),
    "a video shorter than its chunk": (3, ["depth"], {"num_video_frames_per_chunk": 9}),
    "the start of a longer control": (9, ["depth"], {"num_frames": 6}),
}


def request(count, hints, files=(), **fields):
    return video(
        "a kite", 7, files, control_videos=controls.uris(count, *hints), **{"size": "48x32"} | COMMON | fields
    )


@functools.cache
def expected(name):
    count, hints, fields = CASES[name]
    return controls.reference("a kite", 7, count, hints, **COMMON, **fields)


@pytest.mark.parametrize("name", CASES)
def test_it_is_within_one_grey_level(one_rank, name):
    count, hints, fields = CASES[name]
    assert_same_pixels(*one_rank.run(request(count, hints, **fields))[0].frames(), expected(name))


def test_the_control_shows(one_rank):
    (depth,), (seg,) = (each.frames() for each in one_rank.run(request(5, ["depth"]), request(5, ["seg"])))
    assert abs(depth.astype(int) - seg).mean() > 3


def test_from_a_first_frame(one_rank):
    (ours,) = one_rank.run(request(5, ["depth"], (cosmos3.encoded(cosmos3.photo()),)))
    first = {"video": [cosmos3.photo()], "num_first_chunk_conditional_frames": 1}
    assert_same_pixels(*ours.frames(), controls.reference("a kite", 7, 5, ["depth"], **COMMON, **first))


@pytest.mark.parametrize("mesh", [{"tp": 2, "sp": 2}, {"sp": 2, "cfg": 2}])
def test_on_a_mesh_with_the_decoder_on_two_ranks(mesh):
    fields, names = deployment(checkpoint(), **mesh), [list(CASES)[at] for at in (1, 2, 4)]
    fields["node_groups"][1]["node_names"].remove("vae_decoder")
    fields["node_groups"].append({"node_names": ["vae_decoder"], "ranks": [0, 1], "sp_size": 2})
    made = generate_on_ranks(fields, [request(*CASES[name][:2], **CASES[name][2]) for name in names])
    for ours, name in zip(made, names, strict=True):
        assert_same_pixels(ours, expected(name))


def test_it_resumes_within_a_chunk_and_across_chunks_with_no_step_redone(one_rank):
    job = one_rank.model.accept(request(15, ["depth"], **LONG))
    (whole,) = one_rank.run(job)
    assert whole.calls.count(("dit", "denoise")) == 9 and len(whole.snapshots) == 3 * 4 - 1
    for snapshot in whole.snapshots[1::2]:
        (session,) = one_rank.run(job, snapshot=snapshot)
        assert np.array_equal(session.frames(), whole.frames())
        assert (
            session.calls.count(("dit", "denoise"))
            == 9 - 3 * len(snapshot["finished"]) - snapshot["steps_done"]
        )


@pytest.mark.parametrize(
    ("hints", "values"),
    [
        (["edge"], (3, 1.5, 93, 30)),
        (["seg"], (3, 2, 93, 30)),
        (["wsm"], (1, 3, 101, 10)),
        (["edge", "seg"], (6, 1, 93, 30)),
    ],
)
def test_nvidias_values_for_each_hint(model, hints, values):
    its = model.accept(
        Request("video", "a", {"recipe": "nvidia", "control_videos": controls.uris(6, *hints, rate=30)})
    ).request
    assert (its.guidance_scale, its.control_guidance, its.chunk_frames, its.fps) == values
    assert (its.flow_shift, its.num_frames, its.resolution) == (10, 6 * its.fps // 30, "320x208")


def test_nvidias_recipe_has_its_sigmas_and_its_captions(one_rank):
    class Even(UniPCMultistepScheduler):
        def set_timesteps(self, steps, device=None):
            super().set_timesteps(steps, device, sigmas=np.linspace(0.999, 0, steps + 1)[:-1])

    facts = "The video is 0.5 seconds long and is of 10 FPS. This video is of 32x48 resolution."
    prompt = (
        f"a kite. {facts} Follow the depth control video precisely: shape, contour, silhouette, position, "
        "and motion of every visible structure must align with the depth signal at every frame."
    )
    scheduler = Even(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=10.0)
    chunks = {"num_video_frames_per_chunk": 5}
    theirs = {"negative_prompt": facts, "guidance_scale": 3, "control_guidance": 1.5, "scheduler": scheduler}
    (ours,) = one_rank.run(request(9, ["depth"], recipe="nvidia", **chunks))
    assert_same_pixels(
        *ours.frames(), controls.reference(prompt, 7, 9, ["depth"], **COMMON, **chunks, **theirs)
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"control_videos": {"dept": "x"}}, "did you mean depth"),
        ({"control_videos": {"depth": "/a.mp4"}}, "control_depth: send a data URI"),
        ({"control_depth": cosmos3.data_uri(b"no clip")}, "control_depth: it is not an mp4"),
        (
            {"control_videos": controls.uris(9, "edge") | controls.uris(5, "seg")},
            "control_seg: it is too short",
        ),
        ({"control_guidance": 2}, "control_guidance: it needs control_videos"),
        ({"control_videos": controls.uris(5, "edge"), "generate_sound": True}, "do not go with sound"),
        (
            {"control_videos": controls.uris(9, "edge"), **LONG, "num_video_frames_per_chunk": 5},
            "below a chunk's 5",
        ),
        (
            {"control_videos": controls.uris(5, "edge"), "num_video_frames_per_chunk": 9999},
            "limits.max_frames",
        ),
    ],
)
def test_what_is_refused(model, fields, message):
    with pytest.raises(Refused, match=message):
        model.accept(Request("video", "a kite", fields))


def test_the_memory_plan_counts_a_chunk_and_its_controls(model):
    model.measure()
    memory = model.memory_model()
    plain = memory.shape_of(model.accept(video("a kite", size="48x32", num_frames=9)))
    hinted = memory.shape_of(model.accept(request(15, ["edge", "depth"], **LONG)))
    assert hinted.tokens(model.architecture) == 3 * plain.tokens(model.architecture)
    assert (len(hinted.prompts), hinted.encoded_frames, hinted.all_frames) == (3, 9, 15)
    assert "vae_encoder" in memory.nodes_of(hinted)
