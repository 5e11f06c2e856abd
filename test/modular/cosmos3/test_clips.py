"""Clips as people have them, and as they should not be."""

import gc
import io
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest
from PIL import ImageOps

from mstar.config import Limits
from mstar.media import clip
from mstar.media.upload_check import check_clip
from mstar.media.writing import write_media
from mstar.models import Refused
from test.support.clips import LOSSLESS, encode, moving, reading_of
from test.support.server import wait_until

FRAMES = moving(24, 96, 64)
X265 = {"x265-params": "log-level=none:keyint=8:open-gop=1:pools=none:crf=10"}
KINDS = {
    "h264, with B-frames and sound": {"options": {"g": "8", "bf": "3", "crf": "10"}, "has_sound": True},
    "h264, open GOP": {"options": {"x264-params": "keyint=7:open-gop=1:scenecut=0:b-adapt=0", "crf": "10"}},
    "h264, intra refresh": {"options": {"x264-params": "keyint=7:intra-refresh=1:scenecut=0", "crf": "10"}},
    "webm as it is recorded live": {"container": "webm", "codec": "libvpx-vp9", "muxer": {"live": "1"}},
    "hevc in mov, open GOP": {"container": "mov", "codec": "libx265", "options": X265},
    "hevc, 10-bit": {"codec": "libx265", "pix_fmt": "yuv420p10le", "options": X265},
    "vp9 in webm, with sound": {
        "container": "webm",
        "codec": "libvpx-vp9",
        "options": {"g": "8", "crf": "10"},
        "has_sound": True,
    },
    "uneven times": {"times": [100 * at + at % 3 * 20 for at in range(24)], "options": {"crf": "10"}},
    "fragmented": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "options": {"g": "8", "crf": "10"}},
}


def read(data, count=5, from_end=False, **limits):
    return list(clip.read_frames(data, **reading_of(count, 10, from_end, Limits(**limits))))


def assert_close(ours, expected):
    """Two different frames are about 50 levels apart."""
    for mine, theirs in zip(ours, expected, strict=True):
        assert np.abs(np.asarray(mine, int) - np.asarray(theirs)).mean() < 6


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_and_the_last_frames_are_found(kind):
    data = encode(FRAMES, **KINDS[kind])
    for count in (1, 5, 9, 24):
        assert_close(read(data, count), FRAMES[:count])
        assert_close(read(data, count, from_end=True), FRAMES[-count:])


@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_a_phones_clip_is_turned_upright(degrees):
    assert_close(
        read(encode(FRAMES, rotation=degrees)), [each.rotate(degrees, expand=True) for each in FRAMES[:5]]
    )


@pytest.mark.parametrize("degrees", [0, 90, -90, 180])
def test_a_front_cameras_clip_is_mirrored(degrees):
    shown = [ImageOps.mirror(each.rotate(degrees, expand=True)) for each in FRAMES[:5]]
    assert_close(read(encode(FRAMES, rotation=degrees, is_mirrored=True)), shown)


def test_odd_sizes_keep_their_pixels():
    frames = moving(5, 33, 17)
    assert np.array_equal(read(encode(frames, **LOSSLESS)), frames)


def test_frames_that_an_edit_list_hides_do_not_count():
    data = encode(FRAMES, times=range(-300, 2100, 100), options={"crf": "10"})
    assert_close(read(data), FRAMES[3:8])


def test_only_the_frames_from_the_nearest_keyframe_are_decoded():
    data = encode(FRAMES, options={"g": "8", "sc_threshold": "0", "bf": "0"})
    assert len(read(data, max_input_frames=5)) == len(read(data, from_end=True, max_input_frames=8)) == 5
    with pytest.raises(clip.BadClip, match=r"8 frames .* the 7 of limits.max_input_frames"):
        read(data, from_end=True, max_input_frames=7)


def sound_only():
    with av.open(file := io.BytesIO(), "w", format="mp4") as out:
        track, frame = (
            out.add_stream("aac", rate=48000),
            av.AudioFrame.from_ndarray(np.zeros((1, 9600), "i2"), "s16"),
        )
        frame.sample_rate = 48000
        out.mux([*track.encode(frame), *track.encode()])
    return file.getvalue()


def test_a_bad_clip_is_named(tmp_path, subtests):
    whole, webm = encode(FRAMES), encode(FRAMES, "webm", "libvpx-vp9")
    streamable = encode(FRAMES, path=tmp_path / "clip.mp4", muxer={"movflags": "+faststart"})
    at = whole.index(b"mdat") + 1500
    for data, limits, cause in [
        (whole[: len(whole) // 2], {}, "broken"),
        (streamable[: len(streamable) // 2], {}, "cut short"),
        (webm[: len(webm) // 2], {}, "cut short"),
        (webm[:-200], {}, "cut short"),
        (whole[:at] + bytes(2000) + whole[at + 2000 :], {}, "broken"),
        (encode(FRAMES[:3]), {}, "too short: it has 3 frames, and this request needs 5"),
        (sound_only(), {}, "no video track"),
        (whole, {"max_input_pixels": 6000}, "96x64 has more pixels than the 6000 of limits.max_input_pixels"),
        (encode(moving(5, 640, 480)), {"max_input_pixels": 100}, "limits.max_input_pixels"),
        (b"ffconcat version 1.0\nfile clip.mp4\n", {}, "not an mp4, mov or webm"),
        (b"#EXTM3U\n#EXTINF:1,\nclip.mp4\n", {}, "not an mp4, mov or webm"),
    ]:
        with subtests.test(cause), pytest.raises(clip.BadClip, match=cause):
            read(data, **limits)


def test_the_check_gives_the_size_or_a_refusal_and_keeps_to_its_time():
    data, limits = encode(FRAMES, rotation=90), Limits()
    assert check_clip(data, reading_of(5, 10, False, limits), 60) == (64, 96)
    with pytest.raises(Refused, match="video: it is too short"):
        check_clip(data, reading_of(25, 10, False, limits), 60)
    with pytest.raises(Refused, match=r"longer than the 0.001 s of limits.max_decode_s"):
        check_clip(data, reading_of(5, 10, False, limits), 0.001)


def test_writing_and_reading_a_clip_leaves_no_threads_for_a_fork_to_hang_on(tmp_path):
    def threads():
        return {each.id for each in psutil.Process().threads()}

    def write_and_read():
        before = threads()
        write_media(tmp_path / "clip", np.asarray(FRAMES), "mp4", 24, 100)
        data = (tmp_path / "clip").read_bytes()
        assert len(read(data)) == 5
        gc.collect()
        wait_until(lambda: threads() <= before, "the end of FFmpeg's threads")

    with ThreadPoolExecutor(1) as fresh_thread:
        fresh_thread.submit(write_and_read).result()
