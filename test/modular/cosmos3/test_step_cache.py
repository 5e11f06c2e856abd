"""`step_cache` gives the pixels of diffusers' SeaCache, also after a fault."""

import dataclasses

import numpy as np
import pytest

from mstar.models.cosmos3.transformer import Transformer
from test.support import cosmos3, modes
from test.support.cosmos3_ranks import OneRank
from test.support.modes import CLIP, DISTILLED, MODES, Mode

STEPS = 20
CACHED = {"step_cache": True, "num_inference_steps": STEPS}
VIDEO = Mode(CLIP | {"size": "48x48", "num_frames": 5} | CACHED)


def changed(mode, **fields):
    return dataclasses.replace(mode, fields=mode.fields | fields)


@pytest.fixture
def passes(monkeypatch):
    """It gains an item with each pass through the layers."""
    counted, forward = [], Transformer.forward
    monkeypatch.setattr(Transformer, "forward", lambda *args: counted.extend(args[2]) or forward(*args))
    return counted


@pytest.mark.parametrize(
    "mode",
    [
        VIDEO,
        changed(VIDEO, guidance_scale=1),
        changed(MODES["sound from a video"], **CACHED),
        changed(MODES["policy"], action_chunk_size=4, **CACHED),
    ],
    ids=["video", "no guidance", "sound from a video", "policy"],
)
def test_it_skips_passes_and_matches_diffusers(one_rank, passes, mode):
    (session,) = one_rank.run(mode.request)
    modes.assert_matches(modes.result_in(session), mode)
    each_step = 1 if mode.fields.get("guidance_scale") == 1 else 2
    assert len(passes) < 0.8 * each_step * STEPS


def test_a_distilled_checkpoint_matches_diffusers(tmp_path):
    mode = changed(DISTILLED["distilled"], step_cache=True)
    (session,) = OneRank(cosmos3.deployment(cosmos3.checkpoint("distilled")), tmp_path).run(mode.request)
    modes.assert_matches(modes.result_in(session), mode)


def test_it_is_off_by_default_and_changes_the_picture(one_rank, passes):
    plain = Mode({name: value for name, value in VIDEO.fields.items() if name != "step_cache"})
    (exact,) = one_rank.run(plain.request)
    assert len(passes) == 2 * STEPS
    (cached,) = one_rank.run(VIDEO.request)
    assert np.abs(cached.frames()[0].astype(int) - exact.frames()[0]).max() > 1


def test_with_no_frame_to_denoise_nothing_is_skipped(one_rank, passes):
    one_rank.run(changed(MODES["inverse dynamics"], action_chunk_size=4, step_cache=True).request)
    assert len(passes) == 2 * modes.STEPS


@pytest.mark.parametrize("fields", [{}, {"guidance_interval": [300, 900]}])
def test_a_resumed_request_takes_the_same_decisions(one_rank, fields):
    request = changed(VIDEO, **fields).request
    (whole,) = one_rank.run(request)
    assert {each["gate"][0] for each in whole.snapshots[: STEPS - 1]} == {1, 2, 3}
    for done, snapshot in list(enumerate(whole.snapshots[: STEPS - 1], 1))[::2]:
        (session,) = one_rank.run(request, snapshot=snapshot)
        assert [each["gate"] for each in session.snapshots] == [
            each["gate"] for each in whole.snapshots[done:]
        ]
        assert np.array_equal(session.frames(), whole.frames())
