"""`Job`: an accepted request, with all that its flow needs."""

from dataclasses import dataclass
from typing import NamedTuple

from mstar.media.upload_check import Reading
from mstar.models.cosmos3.settings import Settings


class Source(NamedTuple):
    """The picture or the clip, and how the encoder is to read it."""

    data: bytes
    reading: Reading | None  # None for a picture
    max_pixels: int
    fitting: str
    width: int
    height: int


class Soundtrack(NamedTuple):
    tokens: int
    samples: int  # as were asked for. The tokens hold up to a token's more
    rate: int
    channels: int


@dataclass(frozen=True)
class Job:
    modalities: tuple[str, ...]  # of its outputs
    settings: Settings
    seed: int
    prompt: str
    prompt_ids: list[int]
    negative_ids: list[int] | None  # None where there is no guidance
    source: Source | None
    clean_frames: tuple[int, ...]  # the latent frames that are taken from the source
    soundtrack: Soundtrack | None

    @property
    def modality(self) -> str | None:
        """That of its frames, if any are decoded."""
        return next((each for each in self.modalities if each in ("image", "video")), None)

    @property
    def caches_steps(self) -> bool:
        """SeaCache watches the video's latents, so it needs some that are denoised."""
        return self.settings.step_cache and len(self.clean_frames) < self.settings.latent_frames

    @property
    def streams(self) -> list[str]:
        """Those whose latents are wanted. The others are only denoised beside them."""
        has_mp4 = self.modality and self.settings.output_format == "mp4"
        wanted = {
            "vision": self.modality,
            "sound": self.soundtrack and (has_mp4 or "audio" in self.modalities),
            "action": self.settings.action_mode in ("policy", "inverse_dynamics"),
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]
