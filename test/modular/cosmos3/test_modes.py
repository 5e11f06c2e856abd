"""Video-to-video, sound, actions and distilled checkpoints on one rank: against diffusers, and resumed."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as theirs
from diffusers.video_processor import VideoProcessor

from mstar.media.fitting import contain
from mstar.models.cosmos3 import actions
from mstar.models.cosmos3.captions import caption
from mstar.models.cosmos3.request import Cosmos3Request
from test.support import clips, cosmos3, modes
from test.support.cosmos3_ranks import OneRank
from test.support.modes import ACTIONS, CLIP, DISTILLED, MODES, ROBOT, Mode

POLICY = ROBOT | {"action_mode": "policy"}
EDGES = {
    "one action": Mode(POLICY | {"action_chunk_size": 1}, "image", ("video", "action")),
    "a chunk of 6, from a video": Mode(POLICY | {"action_chunk_size": 6}, "video", ("video", "action")),
    "too few actions": Mode(
        ROBOT | {"action_mode": "forward_dynamics", "action": ACTIONS[:3].tolist()}, "image"
    ),
    "all three streams": Mode(POLICY | {"negative_prompt": "blur"}, "image", ("video", "audio", "action")),
    "only the last frame": Mode(CLIP | {"condition_frame_indexes_vision": [2]}, "video"),
    "sound alone": Mode(CLIP, None, ("audio",)),
}


@pytest.fixture(scope="module")
def rank_for(one_rank, tmp_path_factory):
    distilled = OneRank(
        cosmos3.deployment(cosmos3.checkpoint("distilled")), tmp_path_factory.mktemp("distilled")
    )
    return lambda mode: distilled if mode.checkpoint == "distilled" else one_rank


@pytest.mark.parametrize("name", EDGES)
def test_an_edge_matches_diffusers(one_rank, name):
    (session,) = one_rank.run(EDGES[name].request)
    modes.assert_matches(modes.result_in(session), EDGES[name])


@pytest.mark.parametrize("name", MODES | DISTILLED)
def test_a_stored_job_goes_on_from_any_snapshot_with_the_same_bytes(rank_for, name):
    mode = (MODES | DISTILLED)[name]
    rank = rank_for(mode)
    (whole,) = rank.run(mode.request)
    modes.assert_matches(result := modes.result_in(whole), mode)
    stored = json.loads(json.dumps(rank.model.settings_of(job := rank.model.accept(mode.request))))
    assert rank.model.restore(mode.request, stored) == job
    for snapshot in whole.snapshots[:-1]:
        (session,) = rank.run(job, snapshot=snapshot)
        np.testing.assert_equal(modes.result_in(session), result)
        assert session.calls.count(("dit", "denoise")) == modes.STEPS - snapshot["steps_done"]
        assert all(node != "vae_encoder" for node, _ in session.calls)


def test_actions_alone_decode_no_video(one_rank):
    (session,) = one_rank.run(MODES["policy"].request)
    assert {node for node, _ in session.calls} == {"vae_encoder", "dit"}


def test_the_tables_are_the_references():
    domains = {name: actions.DOMAINS[name] for name in theirs._EMBODIMENT_TO_DOMAIN_ID}
    assert {name: each.id for name, each in domains.items()} == theirs._EMBODIMENT_TO_DOMAIN_ID
    widths = {name: each.width for name, each in domains.items() if each.width}
    assert widths == theirs._EMBODIMENT_TO_RAW_ACTION_DIM
    for tier, bins in theirs._ACTION_RESOLUTION_BINS.items():
        for height in range(16, 2000, 16):
            canvas = VideoProcessor.classify_height_width_bin(height, 640, bins)
            assert actions.canvas_for(640, height, int(tier)) == canvas[::-1]


@pytest.mark.parametrize("view_point", theirs._ACTION_VIEWPOINT_TEMPLATES)
@pytest.mark.parametrize(
    ("text", "frames", "fps"), [(' Grip "it" ', 17, 15), ("", 1001, 7.5), ("où?", 61, 24)]
)
def test_the_caption_is_the_references(view_point, text, frames, fps):
    shot = {"view_point": view_point, "num_frames": frames, "fps": fps, "height": 736, "width": 544}
    expected = theirs.Cosmos3OmniPipeline._build_action_json_prompt(text, **shot)
    request = Cosmos3Request(
        prompt=text, num_frames=frames, fps=fps, view_point=view_point, canvas=(544, 736)
    )
    assert caption(request, negative=False) == expected


@pytest.mark.parametrize("size", [(641, 363), (200, 500), (250, 170), (33, 20)])
def test_the_canvas_is_the_references(model, size):
    (picture,) = clips.moving(1, *size)
    pipeline = cosmos3.pipeline(cosmos3.checkpoint())
    frames, sizes, *_ = pipeline._prepare_action_video_conditioning([picture], 256, 1, "cpu", torch.float32)
    settings = model.accept(
        dataclasses.replace(MODES["policy"].request, files=(cosmos3.encoded(picture),))
    ).request
    torch.testing.assert_close(contain(picture, *settings.canvas), frames[0, :, 0])
    assert [settings.height, settings.width] == [16 * (side // 16) for side in sizes[2:].tolist()]


@pytest.mark.parametrize("fps", [7, 23.976, 60])
def test_the_mp4s_sound_is_in_step_with_its_frames(one_rank, fps):
    mode = Mode(
        CLIP | {"fps": fps, "output_format": "mp4", "num_inference_steps": 1}, None, ("video", "audio")
    )
    (session,) = one_rank.run(mode.request)
    mp4, pcm = session.outputs
    wave = modes.result_of({"audio": (pcm.data, pcm.metadata)}).sound
    played, rate, starts_at = clips.sound_of(mp4.data.read_bytes())
    assert (rate, starts_at, len(played)) == (48000, 0, 2)
    assert 0 <= played.shape[1] - int(9 / fps * rate) < 1024  # AAC fills its last frame
    for ours, theirs_ in zip(played - played.mean(1)[:, None], wave - wave.mean(1)[:, None], strict=True):
        assert np.correlate(ours[:6000], theirs_[2000:4000]).argmax() == 2000
