"""Clips as people have them, made with FFmpeg's encoders."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

LOSSLESS = {"codec": "libx264rgb", "pix_fmt": "rgb24", "options": {"qp": "0"}}


def moving(count, width=70, height=50):
    """Smooth frames, each unlike the others and different in every corner."""
    coarse = np.random.default_rng(1).integers(0, 256, (count, 4, 5, 3), dtype=np.uint8)
    return [Image.fromarray(each).resize((width, height), Image.Resampling.BICUBIC) for each in coarse]


def encode(frames, container="mp4", codec="libx264", pix_fmt="yuv420p", options=None, **extras):
    """`extras` are the `rate` or the `times` in ms, `rotation`, `is_mirrored`, `has_sound`, the `muxer`'s
    options, and the codec's `tags`. `frames` are Pillow's or FFmpeg's."""
    rate = Fraction(extras.get("rate", 10))
    tick = Fraction(1, 1000) if "times" in extras else 1 / rate
    file = io.BytesIO() if "path" not in extras else str(extras["path"])
    with av.open(file, "w", format=container, options=extras.get("muxer", {})) as out:
        stream = out.add_stream(codec, rate=rate, options=options or {})
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        for name, value in {"time_base": tick, **extras.get("tags", {})}.items():
            setattr(stream.codec_context, name, value)
        if "rotation" in extras:
            stream.set_display_rotation(extras["rotation"], hflip=extras.get("is_mirrored", False))
        if extras.get("has_sound"):
            track = out.add_stream("libopus" if container == "webm" else "aac", rate=48000, layout="mono")
            noise = np.random.default_rng(0).integers(-999, 999, (1, 4800 * len(frames)), dtype=np.int16)
            sound = av.AudioFrame.from_ndarray(noise, "s16", "mono")
            sound.sample_rate, sound.pts = 48000, 0
            out.mux([*track.encode(sound), *track.encode()])
        for image, time in zip(frames, extras.get("times") or range(10**6), strict=False):
            frame = av.VideoFrame.from_image(image) if isinstance(image, Image.Image) else image
            frame.pts, frame.time_base = time, tick
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return extras["path"].read_bytes() if "path" in extras else file.getvalue()


def sound_of(mp4):
    """[channels, samples] as a player has them, their rate, and when the first plays."""
    with av.open(io.BytesIO(mp4)) as container:
        (track,) = container.streams.audio
        assert track.codec_context.name == "aac"
        frames = list(container.decode(track))
        return np.concatenate([each.to_ndarray() for each in frames], 1), track.rate, frames[0].time


def reading_of(count, fps, from_end, limits):
    most = {"max_pixels": limits.max_input_pixels, "max_frames": limits.max_input_frames}
    return {"count": count, "fps": fps, "from_end": from_end, **most}
