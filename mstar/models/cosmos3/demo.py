"""The demonstration model: a very small Cosmos3, which `demo/train.py` has trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mstar.checkpoint.locate import Checkpoint, locate
from mstar.media.uploads import CONTROL_PREFIX
from mstar.models.cosmos3.model import Cosmos3
from mstar.models.cosmos3.request import CONTROL_FIELDS, Cosmos3Request
from mstar.refusal import refuse_unserved

FOLDER = Path(__file__).with_name("demo_checkpoint")
WORDS = "a red | green | blue | yellow circle | square moves left | right | up | down"
SIDE, FRAMES = 64, 17  # as it was trained
SETTINGS = {
    "width": SIDE,
    "height": SIDE,
    "num_inference_steps": 20,
    "guidance_scale": 2.0,
    "flow_shift": 3.0,
}


class Cosmos3Demo(Cosmos3):
    default_checkpoint = None
    modalities = frozenset({"image", "video"})
    joint_modalities = frozenset()
    example_prompt = "a red circle moves left"
    introduction = f"This is a demonstration model. It knows only these words: {WORDS}."

    def notices(self) -> list[str]:
        return [*super().notices(), self.introduction]

    def prepare(self) -> Checkpoint:
        return locate(self.config.checkpoint or str(FOLDER), self.small_files)

    def measure(self) -> None:
        if not self.config.checkpoint:
            self.read_configs(FOLDER)
        super().measure()

    def recipe(self, asked: Cosmos3Request, section: Cosmos3Request, top: Cosmos3Request) -> Cosmos3Request:
        usual = super().recipe(asked, section, top).replace(**SETTINGS, use_karras_sigmas=False)
        return usual if asked.kind == "image" else usual.replace(num_frames=FRAMES, fps=8.0)

    def follows_upload(self, request: Cosmos3Request) -> bool:
        return False

    def complete(self, request: Cosmos3Request) -> Cosmos3Request:
        if request.hints:
            refuse_unserved("control_videos", "the demonstration model was not trained on them")
        if (request.width, request.height) != (SIDE, SIDE) or request.num_frames > FRAMES:
            request = request.with_notice(f"this model knows only {SIDE}x{SIDE}, and up to {FRAMES} frames")
        if request.prompt and len(self.tokenize(request, negative=False)) == 2:  # the two that end any prompt
            request = request.with_notice(f"this model knows no word of that prompt, but only: {WORDS}")
        return super().complete(request)

    def request_fields(self, modality: str) -> Mapping[str, Any]:
        fields = super().request_fields(modality).items()
        return {
            name: each
            for name, each in fields
            if not name.startswith(CONTROL_PREFIX) and name not in CONTROL_FIELDS
        }
