"""Pixels as the client's inputs, and its results in a notebook."""

import base64
import json

import numpy as np
import pytest
import torch
from PIL import Image

from mstar.client import AudioChunk, GenerateResult, MediaFile, TextChunk, VideoChunk
from mstar.client.bodies import form_parts, json_body
from mstar.media.clip import read_frames
from mstar.media.colours import by_its_tags
from mstar.media.picture_decoder import open_picture
from test.support import clips, cosmos3

PIXELS = np.asarray(cosmos3.photo())


def sent(name, value, **fields):
    uri = json.loads(json_body("a", {name: value, **fields})["content"])[name]
    return base64.b64decode((uri["depth"] if isinstance(uri, dict) else uri).partition(",")[2])


@pytest.mark.parametrize("given", [cosmos3.photo(), PIXELS, PIXELS / 255, torch.tensor(PIXELS)], ids=type)
def test_a_picture_arrives_with_its_own_pixels(given):
    assert np.array_equal(by_its_tags(open_picture(sent("image", given), 10**6)), PIXELS)


def test_a_photo_keeps_its_orientation():
    (photo := cosmos3.photo()).getexif()[274] = 6
    assert by_its_tags(open_picture(sent("image", photo), 10**6)).size == photo.size[::-1]


def test_frames_arrive_with_their_own_pixels_at_the_requests_rate():
    frames, texts = clips.moving(5, 71, 51), {"text": "", "input_modalities": None}
    files = [
        sent("video", frames, fps=7),
        sent("control_videos", {"depth": np.stack(frames)}, fps=7),
        form_parts(texts, {"video": frames}, {"fps": 7})[-1][1][1],
    ]
    for data in files:
        read = read_frames(data, 5, fps=7, from_end=False, max_pixels=10**6, max_frames=9)
        assert np.array_equal(list(read), frames)


def test_a_controls_frames_name_their_rate_so_that_the_server_drops_none():
    frames = clips.moving(5)
    assert json.loads(json_body("a", {"control_wsm": frames})["content"])["fps"] == 24
    with pytest.raises(ValueError, match="fps: set it"):
        json_body("a", {"control_depth": frames, "control_videos": {"edge": clips.encode(frames)}})


@pytest.mark.parametrize(
    ("given", "cause"),
    [(PIXELS.transpose(2, 0, 1), r"but is \[3, 75, 101\]"), (PIXELS * 1.0, "floats from 0 to 1")],
)
def test_an_array_that_could_mean_two_things_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        sent("image", given)


def test_a_simulators_16_bit_depth_is_not_clipped_to_white():
    with pytest.raises(ValueError, match=r"control_depth\[0\] must be uint8.*uint16 from 500"):
        sent("control_depth", [Image.fromarray(np.full((16, 16), 500, np.uint16))])


def test_results_show_inline_and_text_stays_text():
    sound = AudioChunk("audio", b"\0\0", {"sample_rate": 8000})
    chunks = [TextChunk("text", b"<b>", {}), VideoChunk("video", b"abc", {}), sound]
    html = GenerateResult(chunks, "id")._repr_html_()
    assert html.startswith('<pre>&lt;b&gt;</pre><video controls loop src="data:video/mp4;base64,YWJj">')
    assert "data:audio/wav;base64,UklGR" in html
    image = MediaFile.of(b"abc", {"output_format": "jpeg"})
    assert image == b"abc" and image._repr_html_() == '<img src="data:image/jpeg;base64,YWJj">'
    assert MediaFile.of(b"abc", {"output_format": "npy"})._repr_html_() is None
