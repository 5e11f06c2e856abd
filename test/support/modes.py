"""Cosmos3's modes: a request for each, and what unmodified diffusers makes of it."""

import base64
import contextlib
import functools
import json
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mstar.models import Request
from test.support import clips, cosmos3, recipes

PROMPT, SEED, STEPS = "a robot opens a drawer", 5, 4
FRAMES = clips.moving(15)
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (8, 10)).round(3)
# 18 video tokens on a latent grid that is odd, and 10 of sound: the ranks' runs end within segments.
CLIP = {"size": "80x48", "num_frames": 9}
ROBOT = {"domain_name": "droid_lerobot", "action_chunk_size": 8, "resolution_tier": 256}


class Result(NamedTuple):
    frames: np.ndarray | None = None
    sound: np.ndarray | None = None  # [channels, samples]
    actions: np.ndarray | None = None  # [steps, the domain's width]


@dataclass(frozen=True, eq=False)
class Mode:
    fields: dict = field(default_factory=dict)
    source: str | None = None  # "image" or "video"
    outputs: tuple = ("video",)
    checkpoint: str = "plain"
    prompt: str = PROMPT

    @property
    def params(self):
        return {"num_inference_steps": STEPS, "output_format": "npy", **self.fields}

    @property
    def files(self):
        return (_file(self.source, self.fields.get("fps", 24)),) if self.source else ()

    @property
    def request(self):
        return Request(self.outputs[0], self.prompt, self.params, self.files, SEED, self.outputs[1:])


WITH_SOUND = ("video", "audio")
MODES = {
    "video-to-video": Mode(CLIP, "video"),
    "from the end, with a gap": Mode(
        CLIP | {"num_frames": 13, "condition_video_keep": "last", "condition_frame_indexes_vision": [0, 2]},
        "video",
    ),
    "sound": Mode(CLIP, None, WITH_SOUND),
    "sound from an image": Mode(CLIP | {"fps": 12.5}, "image", WITH_SOUND),
    "sound from a video": Mode(CLIP | {"fps": 30}, "video", WITH_SOUND),
    "policy": Mode(ROBOT | {"action_mode": "policy", "view_point": "wrist_view"}, "image", ("action",)),
    "forward dynamics": Mode(
        ROBOT | {"action_mode": "forward_dynamics", "action": ACTIONS.tolist()}, "image"
    ),
    "inverse dynamics": Mode(
        ROBOT | {"action_mode": "inverse_dynamics", "domain_name": "av", "fps": 10},
        "video",
        ("video", "action"),
    ),
}
DISTILLED = {
    "distilled": Mode(CLIP, checkpoint="distilled"),
    "distilled from an image": Mode(CLIP, "image", checkpoint="distilled"),
    "distilled from a video": Mode(CLIP, "video", checkpoint="distilled"),
}


def with_nvidias_recipe(mode):
    return replace(mode, fields=mode.fields | {"recipe": "nvidia"})


@functools.cache
def _file(source, fps):
    """A clip has the request's rate, since diffusers takes frames one by one."""
    if source == "image":
        return cosmos3.encoded(cosmos3.photo())
    return clips.encode(FRAMES, rate=fps, **clips.LOSSLESS)


@functools.cache
def _distilled_pipeline():
    from diffusers import Cosmos3DistilledBlocks, FlowMatchEulerDiscreteScheduler

    folder, parts = (
        cosmos3.checkpoint("distilled"),
        cosmos3.pipeline(cosmos3.checkpoint(), "float32"),
    )  # the same weights
    pipeline = Cosmos3DistilledBlocks().init_pipeline()
    pipeline.update_components(
        transformer=parts.transformer,
        vae=parts.vae,
        text_tokenizer=parts.text_tokenizer,
        scheduler=FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
        distilled_sigmas=json.loads((folder / "modular_model_index.json").read_text())["distilled_sigmas"],
    )
    pipeline.disable_safety_checker()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@functools.cache
def expected(mode):
    import torch
    from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition

    fields = {"num_inference_steps": STEPS, **mode.fields}
    steps = fields.pop("num_inference_steps")
    cache = cosmos3.sea_cache(cosmos3.checkpoint()) if fields.pop("step_cache", False) else None
    given = {"image": {"image": cosmos3.photo()}, "video": {"video": FRAMES}, None: {}}[mode.source]
    if "size" in fields:
        fields["width"], fields["height"] = map(int, fields.pop("size").split("x"))
    if action_mode := fields.pop("action_mode", None):
        rows = fields.pop("action", None)
        options = {name: fields.pop(name) for name in ("resolution_tier", "view_point") if name in fields}
        chunk, domain = fields.pop("action_chunk_size"), fields.pop("domain_name")
        raw = rows and torch.tensor(rows)
        given = {
            "action": CosmosActionCondition(action_mode, chunk, domain, raw_actions=raw, **options, **given)
        }
    is_nvidias = fields.pop("recipe", None) == "nvidia"
    arguments = {"prompt": mode.prompt, "generator": torch.Generator().manual_seed(SEED), **fields, **given}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with cache or contextlib.nullcontext():
            if mode.checkpoint == "distilled":
                arguments |= recipes.text_arguments(arguments, has_negative=False) if is_nvidias else {}
                return Result(np.stack(_distilled_pipeline()(**arguments, output="videos")))
            pipeline = cosmos3.pipeline(cosmos3.checkpoint(), "float32")
            if is_nvidias:
                pipeline, arguments = recipes.as_nvidia_runs(pipeline, arguments)
            made = pipeline(**arguments, num_inference_steps=steps, enable_sound="audio" in mode.outputs)
    finally:
        torch.set_num_threads(threads)
    return Result(
        np.stack(made.video),
        made.sound.numpy() if made.sound is not None else None,
        made.action and made.action[0].numpy(),
    )


def result_of(outputs):
    """From {modality: (bytes, metadata)}."""
    frames = sound = actions = None
    if "video" in outputs:
        frames = cosmos3.frames_of(outputs["video"][0])
    if "audio" in outputs:
        data, metadata = outputs["audio"]
        assert metadata["sample_rate"] == 48000
        sound = np.frombuffer(data, "<i2").reshape(-1, metadata["num_channels"]).T / 2**15
    if "action" in outputs:
        data, metadata = outputs["action"]
        padded = np.frombuffer(data, "<f4").reshape(metadata["shape"])
        actions, rest = np.split(padded, [metadata["raw_action_dim"]], 1)
        assert padded.shape[1] == 64 and not rest.any()
    return Result(frames, sound, actions)


def result_in(session):
    read = lambda data: data if isinstance(data, bytes) else data.read_bytes()  # noqa: E731
    return result_of({each.modality: (read(each.data), each.metadata) for each in session.outputs})


def ask(server, mode):
    form = {"text": mode.prompt, "output_modalities": ",".join(mode.outputs), "streaming": "false"}
    form["model_kwargs"] = json.dumps(mode.params | {"seed": SEED})
    reply = server.http.post("/generate", data=form, files=[("files", each) for each in mode.files] or None)
    assert reply.status_code == 200, reply.text
    outputs = reply.json()["outputs"].items()
    return result_of({name: (base64.b64decode(only["data"]), only["metadata"]) for name, (only,) in outputs})


def assert_matches(ours, mode):
    theirs = expected(mode)
    assert [each is not None for each in ours] == [
        name in mode.outputs for name in ("video", "audio", "action")
    ]
    if ours.frames is not None:
        cosmos3.assert_same_pixels(ours.frames, theirs.frames)
    for mine, reference, tolerance in (
        (ours.sound, theirs.sound, 0.002),
        (ours.actions, theirs.actions, 0.005),
    ):
        if mine is not None:
            assert reference.std() > 20 * tolerance, "so faint a reference proves nothing"
            np.testing.assert_allclose(mine, reference, rtol=0, atol=tolerance)
