"""Bringing FFmpeg's frames to 8-bit RGB in BT.709's colours, by the tags that they carry."""

from fractions import Fraction

import av
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from mstar.refusal import Refused

HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
# BT.601's are so near to BT.709's that players leave them alone.
WIDE = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
# This intent keeps the mid-tones and clips the highlights. The perceptual one turns white into 60% grey.
TO_BT709 = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"


class Converter:
    """One serves a whole clip, since the filter takes seconds to build its table."""

    def __init__(self) -> None:
        # Unlike a frame's own, their threads end with them.
        self._colours, self._alpha = VideoReformatter(), VideoReformatter()
        self._graph: Graph | None = None

    def rgb_of(self, frame: av.VideoFrame) -> Image.Image:
        if frame.color_trc in HDR or frame.color_primaries in WIDE:
            frame = self._in_bt709(frame)
        return Image.fromarray(self._colours.reformat(frame, format="rgb24").to_ndarray())

    def alpha_of(self, frame: av.VideoFrame) -> Image.Image | None:
        if not (frame.format.has_palette or any(each.is_alpha for each in frame.format.components)):
            return None
        return Image.fromarray(self._alpha.reformat(frame, format="rgba").to_ndarray()[..., 3])

    def _in_bt709(self, frame: av.VideoFrame) -> av.VideoFrame:
        frame = self._colours.reformat(frame, format="rgb48le")  # from YUV, the filter is up to 15 levels off
        if frame.color_trc not in HDR:
            frame.color_trc = ColorTrc.BT709  # so that greys stay as they are, like those of any other input
        elif frame.color_primaries not in (*WIDE, ColorPrimaries.BT709):
            frame.color_primaries = ColorPrimaries.BT2020
        if not (graph := self._graph):
            graph = self._graph = Graph()
            graph.threads = 1  # a graph is in a reference cycle, so its threads would outlast it
            source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1))
            steps = graph.add("scale", TO_BT709), graph.add("format", "rgb24"), graph.add("buffersink")
            graph.link_nodes(source, *steps).configure()
        graph.vpush(frame)
        return graph.vpull()


def by_its_tags(picture: Image.Image) -> Image.Image:
    """A HEIC or a PNG may have a clip's tags in place of a profile, as HDR photos do."""
    tags = picture.info.get("nclx_profile") or {}
    transfer, primaries = tags.get("transfer_characteristics", 0), tags.get("color_primaries", 0)
    if transfer not in HDR and primaries not in WIDE:
        return picture
    try:
        frame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call]
        frame.color_trc, frame.color_primaries = transfer, primaries
        return Converter().rgb_of(frame)
    except av.FFmpegError as error:  # it takes no side of millions of pixels
        size = f"{picture.width}x{picture.height}"
        message = f"image: FFmpeg cannot convert its colours at {size} ({error.strerror}); send it in sRGB"
        raise Refused(message, "image") from None
