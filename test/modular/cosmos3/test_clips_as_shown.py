"""A clip is read as a player shows it: its rate, the shape of its pixels, its colours and its alpha."""

import io
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter
from PIL import Image

from mstar.config import Limits
from mstar.media import clip
from mstar.models import Refused, Request
from mstar.models.diffusion import model as intake
from test.support.clips import LOSSLESS, encode, moving, reading_of
from test.support.cosmos3 import checkpoint, deployment
from test.support.cosmos3_ranks import open_model, video

NTSC, FILM = Fraction(30000, 1001), Fraction(24000, 1001)
WEBM = {"container": "webm", "codec": "libvpx-vp9"}
INVERSE = {"action_mode": "inverse_dynamics", "domain_name": "av"}
COLOURS = np.array([(200, 60, 40), (70, 170, 90), (220, 170, 140), (128, 128, 128), (30, 30, 30)])


def read(data, count=1, fps=10, from_end=False, **limits):
    return list(clip.read_frames(data, **reading_of(count, fps, from_end, Limits(**limits))))


def numbered(count, **how):
    """Each frame is as grey as five times its number."""
    frames = [Image.new("RGB", (32, 32), (5 * at,) * 3) for at in range(count)]
    return encode(frames, **(how if "codec" in how else LOSSLESS | how))


def numbers(frames):
    return [round(each.getpixel((16, 16))[1] / 5) for each in frames]


def accept(model, data, **params):
    return model.accept(Request("video", "a kite", params, (data,)))


def numbers_in(job):
    return numbers(clip.read_frames(job.upload, **job.request.reading(10**9, 10**9)))


@pytest.fixture
def in_process(monkeypatch):
    """Clips are tried without a process for each."""
    monkeypatch.setattr(
        intake, "length_of_clip", lambda data, *_: [*clip.read_length(data, None, 10**6).values()]
    )
    monkeypatch.setattr(intake, "check_clip", lambda data, how, _: next(clip.read_frames(data, **how)).size)


@pytest.mark.parametrize("how", [{}, WEBM], ids=["mp4", "webm"])
def test_a_plain_clip_is_just_decoded(how):
    data = encode(moving(9), rate=24, **how)
    with av.open(io.BytesIO(data)) as container:
        converter = VideoReformatter()
        plain = [converter.reformat(each, format="rgb24").to_ndarray() for each in container.decode()]
    np.testing.assert_array_equal(read(data, 9, 24), plain)


@pytest.mark.parametrize("how", [{}, WEBM], ids=["mp4", "webm, whose times are whole ms"])
@pytest.mark.parametrize("rate", [10, Fraction(25, 2), FILM, 24, NTSC, 60, 120, 240], ids=str)
def test_at_its_own_rate_every_frame_is_taken_once(rate, how):
    data = numbered(20, rate=rate, **how)
    assert (fps := clip.read_length(data, None, 10**6)["fps"]) == float(rate)
    assert numbers(read(data, 20, fps)) == numbers(read(data, 20, fps, from_end=True)) == list(range(20))


@pytest.mark.parametrize("how", [{}, WEBM], ids=["mp4", "webm"])
def test_a_varying_rate_is_the_usual_one_and_a_stall_is_held(how):
    data = numbered(8, times=[0, 33, 68, 100, 200, 232, 267, 300], rate=1000, **how)
    assert clip.read_length(data, None, 10**6)["fps"] == 30
    assert numbers(read(data, 10, 30)) == [0, 1, 2, 3, 3, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("rate", "fps", "first", "last"),
    [
        (60, 20, [0, 3, 6, 9, 12], [37, 40, 43, 46, 49]),
        (60, 24, [0, 2, 5, 7, 10], [39, 41, 44, 46, 49]),
        (240, 24, [0, 10, 20, 30, 40], [9, 19, 29, 39, 49]),
        (10, 20, [0, 0, 1, 1, 2], [47, 47, 48, 48, 49]),
        (NTSC, 30, [0, 1, 2, 3, 4], [45, 46, 47, 48, 49]),
    ],
)
def test_at_another_rate_frames_are_taken_by_time(rate, fps, first, last):
    data = numbered(50, rate=rate)
    assert numbers(read(data, 5, fps)) == first
    assert numbers(read(data, 5, fps, from_end=True)) == last


def test_a_clip_is_as_long_as_it_plays():
    slow = numbered(2)
    assert numbers(read(slow, 5, 24)) == [0, 0, 1, 1, 1]  # the second comes 2.4 ticks in
    with pytest.raises(clip.BadClip, match=r"at 24 fps its 2 frames make 5, .* needs 6"):
        read(slow, 6, 24)
    with pytest.raises(clip.BadClip, match=r"at 24 fps its 10 frames make 4, .* needs 5; .* raise fps"):
        read(numbered(10, rate=60), 5, 24)


def test_with_no_fps_a_request_takes_its_clips(model):
    job = accept(model, numbered(9, rate=10), seconds=2)
    assert (job.request.fps, job.request.num_frames, numbers_in(job)) == (10, 21, [0, 1, 2, 3, 4])


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("rate", [10, 60])
def test_inverse_dynamics_is_the_same_whether_or_not_the_clips_rate_is_named(model, rate):
    data, params = numbered(9, rate=rate), INVERSE | {"num_frames": 9}
    request = Request("video", "a kite", params, (data,))
    assert model.accept(request) == model.accept(replace(request, params=params | {"fps": rate}))


@pytest.mark.usefixtures("in_process")
def test_the_video_plays_at_its_clips_rate(one_rank):
    request = video("", 0, (numbered(5, rate=NTSC),), size="32x32", num_frames=9, num_inference_steps=1)
    (session,) = one_rank.run(replace(request, params=request.params | {"output_format": "mp4"}))
    with av.open(session.outputs[0].data) as container:
        assert container.streams.video[0].average_rate == NTSC


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("rate", "params", "fps", "frames"),
    [
        (60, {"fps": 30, "condition_video_keep": "last"}, 30, [11, 13, 15, 17, 19]),
        (60, {"seconds": 1, "num_frames": 61}, 60, [0, 1, 2, 3, 4]),
        (480, {}, 240, [0, 2, 4, 6, 8]),
        (10, INVERSE | {"seconds": 0.9}, 10, list(range(9))),
        (60, INVERSE | {"fps": 15, "action_chunk_size": 4}, 15, [0, 4, 8, 12, 16]),
    ],
)
def test_a_requests_rate_picks_its_frames(model, rate, params, fps, frames):
    job = accept(model, numbered(20, rate=rate), **params)
    assert (job.request.fps, numbers_in(job)) == (fps, frames)


@pytest.mark.usefixtures("in_process")
def test_the_operators_rate_wins_over_the_clips_for_its_kind():
    model, data = open_model(deployment(checkpoint(), request_defaults={"action": {"fps": 15}})), numbered(9)
    assert [accept(model, data, **each, num_frames=9).request.fps for each in ({}, INVERSE)] == [10, 15]


@pytest.mark.usefixtures("in_process")
def test_slow_motion_that_passes_a_limit_names_its_rate(model):
    with pytest.raises(Refused, match=r"2401 frames at 240 fps .* limits.max_frames"):
        accept(model, numbered(9, rate=240), seconds=10)


@pytest.mark.usefixtures("in_process")
def test_a_stored_job_takes_the_frames_that_it_was_accepted_for(model):
    request = Request("video", "a kite", {}, (numbered(5, rate=60),))
    stored = model.settings_of(job := model.accept(request))
    assert model.restore(request, stored).request.reading(1, 1) == job.request.reading(1, 1)
    of_format_1 = {name: value for name, value in stored.items() if name != "plays_clip"} | {"fps": 24.0}
    assert numbers_in(model.restore(request, of_format_1)) == [0, 1, 2, 3, 4]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("degrees", "size"), [(0, "512x288"), (90, "288x512")])
def test_wide_pixels_are_made_square_and_then_turned(model, degrees, size):
    frames = moving(5, 360, 288)
    data = encode(frames, rotation=degrees, tags={"sample_aspect_ratio": Fraction(64, 45)})
    assert accept(model, data).request.resolution == size
    shown = frames[0].resize((512, 288)).rotate(degrees, expand=True)
    assert np.abs(np.asarray(read(data)[0], int) - shown).mean() < 4


def test_the_pixel_limit_holds_for_the_size_that_is_shown():
    data = encode(moving(1, 64, 64), tags={"sample_aspect_ratio": Fraction(50)})
    with pytest.raises(clip.BadClip, match=r"3200x64 has more pixels than .* limits.max_input_pixels"):
        read(data, max_input_pixels=10**5)


def stripes(signal, pix_fmt, matrix, levels="MPEG"):
    """A frame with a stripe for each row of R'G'B' in 0..1."""
    pixels = (signal * 65535).round().astype("u2")[None].repeat(32, 0).repeat(32, 1)
    frame = av.VideoFrame.from_ndarray(pixels, "rgb48le")
    return VideoReformatter().reformat(frame, format=pix_fmt, dst_colorspace=matrix, dst_color_range=levels)


def assert_stripes(data, levels):
    np.testing.assert_allclose(np.asarray(read(data)[0], int)[16, 16::32], COLOURS, atol=levels)


def pq(nits):
    """BT.2100, table 4."""
    y = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)


def hlg(nits):
    """BT.2100, table 5, on a display of 1000 nits."""
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[:, None] ** (1 / 1.2 - 1)
    bright = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize(
    ("curve", "trc", "x265"),
    [
        pytest.param(hlg, 18, "", id="HLG"),
        pytest.param(
            pq,
            16,
            ":master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,1)",
            id="PQ",
        ),
    ],
)
def test_hdr_is_converted_to_bt709(curve, trc, x265):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (COLOURS / 255) ** 2.4 @ to_bt2020.T  # as BT.2087 and BT.2408 place SDR in HDR
    data = encode(
        [stripes(curve(nits), "yuv420p10le", "BT2020")],
        codec="libx265",
        pix_fmt="yuv420p10le",
        # With B-frames, x265 gives the packet of a one-frame clip an arbitrary decoding time.
        options={"x265-params": f"log-level=none:pools=none:bframes=0:lossless=1{x265}"},
        tags={"colorspace": 9, "color_primaries": 9, "color_trc": trc},
    )
    assert_stripes(data, 3)


@pytest.mark.parametrize("levels", ["MPEG", "JPEG"])
@pytest.mark.parametrize(("matrix", "tag"), [("ITU709", 1), ("ITU601", 6)])
def test_the_matrix_and_the_range_are_those_of_the_tags(matrix, tag, levels):
    tags = dict.fromkeys(("colorspace", "color_primaries", "color_trc"), tag)
    frame = stripes(COLOURS / 255, "yuv420p", matrix, levels)
    assert_stripes(encode([frame], options={"qp": "0"}, tags=tags | {"color_range": frame.color_range}), 3)


@pytest.mark.parametrize(
    "how",
    [
        {"container": "mov", "codec": "prores_ks", "pix_fmt": "yuva444p10le"},
        {"container": "mov", "codec": "qtrle", "pix_fmt": "argb"},
        {"container": "webm", "codec": "libvpx-vp9", "pix_fmt": "yuva420p", "options": {"g": "2"}},
        {"container": "webm", "codec": "libvpx", "pix_fmt": "yuva420p", "options": {"auto-alt-ref": "0"}},
    ],
    ids=lambda how: how["codec"],
)
def test_a_clip_with_alpha_is_flattened_on_white(how):
    frames = [np.full((34, 50, 4), (0, 0, 0, alpha), "u1") for alpha in (0, 51, 102, 204, 255)]
    data = encode([av.VideoFrame.from_ndarray(each, "rgba") for each in frames], **how)
    greys = [np.mean(each) for each in read(data, 3) + read(data, 2, from_end=True)]
    np.testing.assert_allclose(greys, [255, 204, 153, 51, 0], atol=3)
