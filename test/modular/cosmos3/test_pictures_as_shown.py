"""A picture is read as a viewer shows it: by its colour profile, on white, and from a HEIC too."""

import io
import itertools
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from mstar.config import Limits
from mstar.media.colours import by_its_tags
from mstar.media.picture_decoder import open_picture
from mstar.media.upload_check import check_picture
from mstar.models import Refused
from test.support.cosmos3 import encoded, photo
from test.support.cosmos3_ranks import video

D50 = 0.9642, 1, 0.8249
# The XYZ of red, green and blue under D50, as their makers publish them.
SRGB = (0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)
ADOBE = (0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)
PROPHOTO = (0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)
P3 = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
GREEN, WHITE = (39, 180, 70), (255, 255, 255)
LOSSLESS_HEIC = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


def srgb_curve(level):
    return np.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4)


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(each * 65536) for each in numbers))


def icc(kind, space, connection, tags):
    """A profile of version 2."""
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50), **tags}
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s28x", start + len(body), 2 << 24, kind, space, connection, b"acsp")
    return (header + fixed(*D50)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def tabulated(curve):
    table = (curve(np.linspace(0, 1, 1024)) * 65535).round().astype(">u2")
    return b"curv\0\0\0\0" + struct.pack(">I", len(table)) + table.tobytes()


def rgb_profile(primaries, curve):
    tags = {}
    for channel, xyz in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {channel + b"XYZ": b"XYZ \0\0\0\0" + fixed(*xyz), channel + b"TRC": tabulated(curve)}
    return icc(b"mntr", b"RGB ", b"XYZ ", tags)


def green_in(primaries, curve):
    """The levels that show as GREEN in that space."""
    light = np.linalg.solve(np.transpose(primaries), srgb_curve(np.divide(GREEN, 255)) @ SRGB)
    return tuple(int(np.abs(curve(np.arange(256) / 255) - each).argmin()) for each in light)


def saved(image, kind, **options):
    if kind != "HEIC":
        return encoded(image, kind, **{"quality": 100, "lossless": True, **options})
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), **LOSSLESS_HEIC | options)
    return file.getvalue()


def pixels(data):
    image = by_its_tags(open_picture(data, 10**6))
    assert image.mode == "RGB"
    return np.asarray(image, int)


def assert_colour(data, colour, levels=0):
    np.testing.assert_allclose(pixels(data)[8, 8], colour, atol=levels)


@pytest.mark.parametrize(
    ("kind", "primaries", "curve"),
    [
        pytest.param("JPEG", ADOBE, lambda level: level**2.2, id="Adobe RGB"),
        pytest.param("JPEG", PROPHOTO, lambda level: level**1.8, id="ProPhoto"),
        *(pytest.param(kind, P3, srgb_curve, id=f"P3 {kind}") for kind in ("JPEG", "PNG", "WEBP", "HEIC")),
        pytest.param("PNG", SRGB, lambda level: level, id="linear sRGB"),
    ],
)
def test_a_profile_is_applied(kind, primaries, curve):
    image = Image.new("RGB", (16, 16), green_in(primaries, curve))
    assert_colour(saved(image, kind, icc_profile=rgb_profile(primaries, curve)), GREEN, 5)


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_a_profile_is_applied_to_a_palette_and_beside_alpha(mode):
    image = Image.new("RGB", (16, 16), green_in(P3, srgb_curve)).quantize().convert(mode)
    assert_colour(saved(image, "PNG", icc_profile=rgb_profile(P3, srgb_curve)), GREEN, 3)


@pytest.mark.parametrize(("mode", "level"), [("L", 55), ("LA", (55, 255)), ("I;16", 55 * 257)])
def test_a_grey_profile_is_applied(mode, level):
    linear = icc(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": tabulated(lambda level: level)})
    assert_colour(saved(Image.new(mode, (16, 16), level), "PNG", icc_profile=linear), (128, 128, 128), 1)


def test_a_cmyk_profile_is_applied():
    """That of a press whose cyan prints as the grey of L* = 50, which is 119 in sRGB."""
    corners = itertools.product((0, 1), repeat=4)
    lab = b"".join(bytes((0 if k else 128 if c else 255, 128, 128)) for c, _, _, k in corners)
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).flat) + ramp * 4 + lab + ramp * 3
    profile = icc(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})
    assert_colour(
        saved(Image.new("CMYK", (16, 16), (255, 0, 0, 0)), "JPEG", icc_profile=profile), [119] * 3, 2
    )


@pytest.mark.parametrize(
    "profile",
    [
        pytest.param(None, id="none"),
        pytest.param(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), id="sRGB"),
        pytest.param(rgb_profile(SRGB, srgb_curve), id="sRGB as a table"),
        pytest.param(b"no profile", id="broken"),
        pytest.param(rgb_profile(P3, srgb_curve)[:300], id="cut short"),
        pytest.param(icc(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": tabulated(np.sqrt)}), id="for other channels"),
    ],
)
def test_an_srgb_or_a_useless_profile_changes_no_pixel(profile):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), dtype=np.uint8)
    np.testing.assert_array_equal(pixels(saved(Image.fromarray(noise), "PNG", icc_profile=profile)), noise)


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA"), ("HEIC", "RGBA")]
)
def test_alpha_is_flattened_on_white(kind, mode):
    for alpha, grey in (0, 255), (51, 214), (255, 50):
        image = Image.new("RGBA", (16, 16), (50, 50, 50, alpha)).convert(mode)
        assert_colour(saved(image, kind), [grey] * 3)


def test_a_heics_premultiplied_alpha_is_flattened_on_white():
    pillow_heif.from_bytes("RGBa", (16, 16), bytes((10, 10, 10, 51)) * 256).save(
        file := io.BytesIO(), **LOSSLESS_HEIC
    )
    assert_colour(file.getvalue(), [214] * 3, 1)


def png(depth, colour_type, row, **chunks):
    """Of two pixels."""
    header = struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    named = [name.encode() + data for name, data in chunks.items()]
    framed = [(len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in named]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(png(2, 0, b"\x60", tRNS=b"\0\1"), id="2-bit grey"),
        pytest.param(png(4, 0, b"\x5a", tRNS=b"\0\5"), id="4-bit grey"),
        pytest.param(png(8, 0, b"\x12\xaa", tRNS=b"\0\x12"), id="8-bit grey"),
        pytest.param(png(16, 0, b"\x12\xaa\xaa\xaa", tRNS=b"\x12\xaa"), id="16-bit grey"),
        pytest.param(png(8, 2, b"\1\2\3" + b"\xaa" * 3, tRNS=b"\0\1\0\2\0\3"), id="8-bit RGB"),
        pytest.param(png(16, 2, b"\x12\xaa" * 3 + b"\xaa" * 6, tRNS=b"\x12\xaa" * 3), id="16-bit RGB"),
        pytest.param(png(16, 4, bytes(4) + b"\xaa\xaa\xff\xff"), id="16-bit grey and alpha"),
        pytest.param(png(8, 3, b"\0\1", PLTE=bytes(3) + b"\xaa" * 3, tRNS=b"\0"), id="palette"),
        pytest.param(png(8, 3, b"\0\1", PLTE=bytes(6), tRNS=b"\0\x55"), id="palette with partial alpha"),
    ],
)
def test_a_pngs_transparent_colour_is_white(data):
    assert pixels(data).tolist() == [[[255] * 3, [0xAA] * 3]]


@pytest.mark.parametrize("kind", ["JPEG", "HEIC"])
def test_a_phones_photo_is_turned_once_and_converted(kind):
    upright = Image.new("RGB", (64, 128), "white")
    upright.paste(green_in(P3, srgb_curve), (0, 0, 32, 32))
    (exif := Image.Exif())[0x0112] = 6
    options = {"exif": exif.tobytes(), "icc_profile": rgb_profile(P3, srgb_curve), "tile_size": 64}
    data = saved(upright.rotate(90, expand=True), kind, **options)
    assert check_picture(data, Limits()) == (64, 128)
    assert_colour(data, GREEN, 5)


def test_a_heics_tags_stand_for_a_profile():
    image = Image.new("RGB", (16, 16), (187, 73, 52))  # in Display P3
    assert_colour(saved(image, "HEIC", color_primaries=12, transfer_characteristics=13), (200, 60, 40), 5)


def test_a_pngs_tags_stand_for_a_profile():
    hlg = png(8, 2, bytes((155, 69, 40)) * 2, cICP=bytes((9, 18, 0, 1)))  # by BT.2100 and BT.2408
    np.testing.assert_allclose(pixels(hlg)[0, 0], (200, 60, 40), atol=3)
    srgb = png(8, 2, bytes((200, 60, 40)) * 2, cICP=bytes((1, 13, 0, 1)))
    assert pixels(srgb)[0, 0].tolist() == [200, 60, 40]


def test_a_picture_that_ffmpeg_cannot_convert_is_refused():
    sliver = Image.new("RGB", (3_000_000, 1))
    sliver.info["nclx_profile"] = {"color_primaries": 9, "transfer_characteristics": 18}
    with pytest.raises(Refused, match="cannot convert its colours at 3000000x1"):
        by_its_tags(sliver)


def test_the_same_view_gives_the_same_video(one_rank):
    view = photo(32, 32)
    view.paste(WHITE, (0, 0, 16, 32))
    files = [saved(view, "HEIC")]
    for hidden in (255, 0, 0, 0), (0, 0, 255, 0):
        (cut_out := view.convert("RGBA")).paste(hidden, (0, 0, 16, 32))
        files.append(saved(cut_out, "PNG"))
    requests = [video("", 0, (each,), size="32x32", num_frames=5, num_inference_steps=1) for each in files]
    assert len({session.outputs[0].data.read_bytes() for session in one_rank.run(*requests)}) == 1


def test_a_bad_heic_is_refused(subtests):
    whole = saved(photo(256, 256), "HEIC")
    at = whole.index(b"ispe") + 8
    for data, cause in [
        (whole[:100], "broken"),
        (whole[: len(whole) // 2], "broken"),
        (whole[:at] + struct.pack(">II", 9000, 9000) + whole[at + 8 :], "limits.max_input_pixels"),
        (whole[:at] + struct.pack(">II", 16, 16) + whole[at + 8 :], "broken"),
    ]:
        with subtests.test(cause), pytest.raises(Refused, match=cause):
            check_picture(data, Limits())
