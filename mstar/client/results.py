"""What a call returns."""

import base64
import html
import io
import os
import struct
import wave
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

FilePath = str | os.PathLike[str]
# By format: a notebook's element for it.
ELEMENTS = {
    **{each: f'<img src="data:image/{each};base64,{{}}">' for each in ("png", "jpeg", "webp")},
    "mp4": '<video controls loop src="data:video/mp4;base64,{}"></video>',
    "wav": '<audio controls src="data:audio/wav;base64,{}"></audio>',
}


def _element(data: bytes, output_format: str | None) -> str | None:
    element = ELEMENTS.get(str(output_format))
    return element and element.format(base64.b64encode(data).decode())


class MediaFile(bytes):
    """A file's bytes, which a notebook shows. `metadata` has its seed and its `settings`."""

    metadata: dict[str, Any]

    @classmethod
    def of(cls, data: bytes, metadata: dict[str, Any]) -> Self:
        file = cls(data)
        file.metadata = metadata
        return file

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(f"<{self.metadata.get('output_format', 'file')} of {len(self)} bytes>")

    def _repr_html_(self) -> str | None:
        return _element(self, self.metadata.get("output_format"))


@dataclass(frozen=True)
class Chunk:
    """One output of a request, or in a stream of text one piece of it."""

    modality: str
    data: bytes = field(repr=False)
    metadata: dict[str, Any]

    def save(self, path: FilePath) -> FilePath:
        Path(path).write_bytes(self._file())
        return path

    def _file(self) -> bytes:
        return self.data

    def _repr_html_(self) -> str | None:
        usual = {"image": "png", "video": "mp4", "audio": "wav"}.get(self.modality)
        return _element(self._file(), self.metadata.get("output_format", usual))


class TextChunk(Chunk):
    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class ImageChunk(Chunk):
    """`data` is the file, by default a PNG."""


class VideoChunk(Chunk):
    """`data` is the file, by default an mp4."""


class AudioChunk(Chunk):
    """`data`, also `pcm`, is interleaved 16-bit samples. `save` writes a WAV file."""

    @property
    def pcm(self) -> bytes:
        return self.data

    @property
    def sample_rate(self) -> int:
        return int(self.metadata["sample_rate"])

    @property
    def num_channels(self) -> int:
        return int(self.metadata.get("num_channels", 1))

    def _file(self) -> bytes:
        file = io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((self.num_channels, 2, self.sample_rate, 0, "NONE", ""))
            sound.writeframes(self.data)
        return file.getvalue()


class ActionChunk(Chunk):
    """`data` is float32 of `metadata["shape"]`, padded to the model's width."""

    @property
    def rows(self) -> list[list[float]]:
        """The actions, without that padding."""
        rows = struct.iter_unpack(f"<{self.metadata['shape'][1]}f", self.data)
        return [list(row[: self.metadata.get("raw_action_dim")]) for row in rows]


KINDS = {
    "text": TextChunk,
    "image": ImageChunk,
    "video": VideoChunk,
    "audio": AudioChunk,
    "action": ActionChunk,
}
C = TypeVar("C", bound=Chunk)


def read_chunk(modality: str, output: dict[str, Any]) -> Chunk:
    kind = KINDS.get(modality, Chunk)
    return kind(modality, base64.b64decode(output["data"]), output.get("metadata") or {})


@dataclass(frozen=True)
class GenerateResult:
    chunks: list[Chunk]
    request_id: str

    @property
    def text(self) -> str | None:
        pieces = [chunk.data for chunk in self._of(TextChunk)]
        return b"".join(pieces).decode(errors="replace") if pieces else None

    @property
    def images(self) -> list[bytes]:
        return [MediaFile.of(chunk.data, chunk.metadata) for chunk in self._of(ImageChunk)]

    @property
    def videos(self) -> list[bytes]:
        return [MediaFile.of(chunk.data, chunk.metadata) for chunk in self._of(VideoChunk)]

    @property
    def audio(self) -> AudioChunk | None:
        """All the sound, joined."""
        if not (pieces := self._of(AudioChunk)):
            return None
        return AudioChunk("audio", b"".join(piece.data for piece in pieces), pieces[0].metadata)

    @property
    def actions(self) -> list[list[float]]:
        return [row for chunk in self._of(ActionChunk) for row in chunk.rows]

    @property
    def raw(self) -> list[dict[str, Any]]:
        return [
            {"modality": chunk.modality, "bytes": chunk.data, "metadata": chunk.metadata}
            for chunk in self.chunks
        ]

    def save_image(self, path: FilePath, index: int = 0) -> FilePath:
        return self._pick(ImageChunk, "image", index).save(path)

    def save_video(self, path: FilePath, index: int = 0) -> FilePath:
        return self._pick(VideoChunk, "video", index).save(path)

    def save_audio(self, path: FilePath) -> FilePath:
        if not (audio := self.audio):
            raise ValueError('the result has no audio: ask for "audio" in output_modalities')
        return audio.save(path)

    def _repr_html_(self) -> str | None:
        text = f"<pre>{html.escape(self.text)}</pre>" if self.text else ""
        return text + "".join(chunk._repr_html_() or "" for chunk in self.chunks) or None

    def _of(self, kind: type[C]) -> list[C]:
        return [chunk for chunk in self.chunks if isinstance(chunk, kind)]

    def _pick(self, kind: type[C], modality: str, index: int) -> C:
        if not -len(found := self._of(kind)) <= index < len(found):
            raise IndexError(f"the result has no {modality} at index {index}: it has {len(found)}")
        return found[index]
