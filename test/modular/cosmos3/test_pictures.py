"""Conditioning images as people have them, and the files that come back."""

import io
import math
import struct
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from mstar.config import Limits
from mstar.media import upload_check
from mstar.media.picture_decoder import open_picture
from mstar.media.writing import write_media
from mstar.models import Refused, Request
from test.support.cosmos3 import checkpoint, data_uri, deployment, encoded, photo, pipeline
from test.support.cosmos3_ranks import open_model, video

PNG = encoded(photo())


def pixels(data):
    return np.asarray(open_picture(data, 10**6)).astype(int)


def refusal(model, files=(), modality="video", **params):
    with pytest.raises(Refused) as caught:
        model.accept(Request(modality, "a kite", params, files))
    assert caught.value.status == 400
    return caught.value.message


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGBA", "PNG"),
        ("L", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("CMYK", "JPEG"),
        ("L", "JPEG"),
        ("RGBA", "WEBP"),
    ],
)
def test_any_mode_becomes_rgb(mode, kind):
    image = photo().convert(mode)
    assert np.abs(pixels(encoded(image, kind, quality=100)) - np.asarray(image.convert("RGB"))).mean() < 3


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    grey = np.asarray(photo().convert("L"))
    np.testing.assert_array_equal(
        pixels(encoded(Image.fromarray(grey.astype(np.uint16) * 257)))[..., 1], grey
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation_is_applied(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright writes it
    sideways = encoded(photo().rotate(90, expand=True), kind, exif=exif, quality=100)
    assert np.abs(pixels(sideways) - np.asarray(photo())).mean() < 3


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_damaged_exif_is_ignored(kind):
    np.testing.assert_array_equal(pixels(encoded(photo(), kind, exif=b"no TIFF", lossless=True)), photo())


@pytest.mark.parametrize("source", [(101, 75), (30, 200), (80, 48)])
def test_the_first_latent_frame_is_that_of_diffusers(one_rank, source):
    image = photo(*source)
    (session,) = one_rank.run(
        video("", 0, (encoded(image),), size="80x48", num_frames=5, num_inference_steps=1)
    )
    ours = session.snapshots[0]["given"]
    with torch.inference_mode():
        theirs, *_ = pipeline(checkpoint()).prepare_latents(
            image, num_frames=5, height=48, width=80, device="cpu", dtype=torch.float32
        )
    torch.testing.assert_close(ours, theirs[0, :, :1], rtol=0, atol=1e-5)


def test_an_image_comes_as_a_file_a_data_uri_or_a_reference(model):
    ways = [
        ({}, (PNG,)),
        ({"image": data_uri(PNG)}, ()),
        ({"input_reference": {"image_url": data_uri(PNG)}}, ()),
    ]
    for params, files in ways:
        assert model.accept(Request("video", "", params, files)).upload == PNG


def claiming(width, height):
    """A small PNG whose header gives that size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def with_scans(count):
    jpeg = encoded(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    return jpeg[:-2] + jpeg[jpeg.rfind(b"\xff\xda") : -2] * count + jpeg[-2:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        pytest.param(PNG[: len(PNG) // 2], "broken", id="truncated PNG"),
        pytest.param(encoded(photo(), "JPEG")[:-400], "broken", id="truncated JPEG"),
        pytest.param(b"", "cannot be read as a PNG", id="empty"),
        pytest.param(encoded(photo(), "TIFF"), "cannot be read as a PNG, JPEG, WebP or HEIC", id="TIFF"),
        pytest.param(b"\0\0\0\x18ftypavif" + bytes(40), "another format", id="AVIF"),
        pytest.param(claiming(9000, 9000), "max_input_pixels", id="over the limit"),
        pytest.param(claiming(60000, 60000), "max_input_pixels", id="over Pillow's limit"),
        pytest.param(with_scans(40_000), "far longer", id="repeated scans"),
        pytest.param(b"\xff\xd8" + b"\xff\xe5\0\2" * 2**21, "takes far", id="millions of segments"),
        pytest.param(encoded(Image.new("L", (1, 20000))), "too narrow", id="a sliver"),
    ],
)
def test_a_bad_image_is_refused(model, data, words):
    assert words in refusal(model, (data,))


@pytest.mark.parametrize(
    ("source", "params", "size"),
    [
        ((1280, 720), {}, "1280x720"),
        ((480, 832), {"size": "auto"}, "480x832"),
        ((1920, 1080), {}, "1360x768"),
        ((2000, 2000), {}, "1024x1024"),
        ((64, 36), {}, "336x192"),
        ((1280, 720), {"size": "64x64"}, "64x64"),
        ((1280, 720), {"width": 512}, "512x1024"),
    ],
)
def test_with_no_size_a_video_takes_its_first_frames_shape(model, source, params, size):
    request = Request("video", "", params, (encoded(Image.new("L", source)),))
    job = model.accept(request)
    assert job.request.resolution == "{}x{}".format(*job.request.encoded_size) == size
    assert model.restore(request, model.settings_of(job)).request.resolution == size


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"request_defaults": {"video": {"size": "64x48"}}}, "64x48"),
        ({"request_defaults": {"size": "1024x1024"}}, "1024x1024"),
        ({"request_defaults": {"image": {"size": "64x48"}}}, "1280x720"),
        ({"limits": {"max_pixels": 640 * 360}}, "640x352"),
    ],
)
def test_the_operators_size_and_limits_win_over_the_pictures(fields, size):
    request = Request("video", "", {}, (encoded(Image.new("L", (1280, 720))),))
    assert open_model(deployment(checkpoint(), **fields)).accept(request).request.resolution == size


def test_large_pictures_take_turns_and_hold_up_no_others():
    limits = Limits(max_input_pixels=25_000_000)
    large = encoded(Image.new("RGB", (5000, 4000)), "WEBP", method=0)
    with pytest.raises(Refused, match="broken"):
        upload_check.check_picture(claiming(5000, 4000), limits)
    assert upload_check.check_picture(large, limits) == (5000, 4000)  # the broken one has given its turn back
    with upload_check.LARGE_PICTURES:
        assert upload_check.check_picture(PNG, limits) == photo().size
        with pytest.raises(Refused, match="decoder busy"):
            upload_check.check_picture(PNG, Limits(max_input_pixels=math.prod(photo().size), max_decode_s=2))


def test_no_path_is_read_and_no_url_fetched(model, tmp_path):
    (tmp_path / "real.png").write_bytes(PNG)
    for value in (str(tmp_path / "real.png"), (tmp_path / "real.png").as_uri(), "https://host.invalid/a.png"):
        assert "reads no path and fetches no URL" in refusal(model, image=value)
    assert "base64" in refusal(model, image="data:image/png;base64,@@")


def test_an_image_that_would_go_unused_is_refused(model):
    assert "5 frames or more" in refusal(model, (PNG,), num_frames=1)
    assert "5 frames or more" in refusal(model, (PNG,), "image")
    assert "one image" in refusal(model, (PNG,), image=data_uri(PNG))
    groups = [{"node_names": ["dit", "vae_decoder"], "ranks": [0]}]
    assert "vae_encoder" in refusal(open_model(deployment(checkpoint(), node_groups=groups)), (PNG,))


def test_the_mp4_is_one_that_browsers_play(tmp_path):
    frames = np.stack([np.roll(np.asarray(photo(320, 192)), shift, 1) for shift in range(9)])
    write_media(tmp_path / "clip", frames, "mp4", 29.97, 100)
    data = (tmp_path / "clip").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, codec.colorspace) == ("h264", "yuv420p", 1)
        assert stream.average_rate == Fraction("29.97")
        played = [
            frame.to_ndarray(format="rgb24", src_colorspace="ITU709") for frame in container.decode(stream)
        ]
    assert np.abs(np.stack(played).astype(int) - frames).mean() < 3  # the other matrix gives 6


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_other_image_formats_follow_output_compression(one_rank, output_format):
    fields = {"size": "64x48", "num_inference_steps": 1, "output_format": output_format}
    requests = [Request("image", "fog", {**fields, "output_compression": level}) for level in (10, 100)]
    coarse, fine = (session.outputs[0].data for session in one_rank.run(*requests))
    assert Image.open(coarse).format == output_format.upper()
    assert coarse.stat().st_size < fine.stat().st_size / 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("output_format", ["mp4", "npy", "png"])
def test_a_full_disk_refuses_the_request_and_leaves_no_file(tmp_path, output_format):
    (tmp_path / "out").symlink_to("/dev/full")
    with pytest.raises(Refused) as caught:
        write_media(tmp_path / "out", np.asarray(photo(64, 48))[None], output_format, 24, 100)
    assert caught.value.status == 507
    assert not list(tmp_path.iterdir())
