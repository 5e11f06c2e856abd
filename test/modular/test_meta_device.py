"""Every node, in every mode, as each rank of a 2x2 mesh on the meta device. A new mode gets a row here."""

import inspect
import pkgutil

import pytest
import torch

from mstar.layers.vocabulary import Vocabulary
from mstar.models import Request
from mstar.models.cosmos3 import transformer
from mstar.models.diffusion import samplers
from mstar.models.diffusion.vae import decoding
from mstar.models.llama import transformer as llama_transformer
from mstar.models.node import STEP_MARK
from mstar.models.registry import MODELS, model_class
from test.support import controls, cosmos3, llama, modes, pipelines
from test.support.cosmos3_ranks import open_model, video
from test.support.meta import MetaRank, MisplacedTensor

CLIP = {"size": "48x48", "num_frames": 5, "num_inference_steps": 4}
PICTURE = (cosmos3.encoded(cosmos3.photo()),)
TEXT = {"prompt_token_ids": [*range(11)], "max_tokens": 3, "ignore_eos": True}
CHUNKS = {"size": "48x48", "num_inference_steps": 2, "num_video_frames_per_chunk": 5, "control_guidance": 2}
UNDECODED = {"until": "vae_decoder.start"}  # decoding is slow here, and the same in every mode
# The checkpoint, the request, and how it is run.
MODES = {
    "image": ("plain", Request("image", "a kite", {"size": "48x48", "num_inference_steps": 3}), {}),
    "video": ("plain", video("a kite", **CLIP), {}),
    "video from a picture": ("plain", video("a kite", 0, PICTURE, **CLIP), {}),
    "no guidance": ("plain", video("a kite", guidance_scale=1, **CLIP), UNDECODED),
    "guidance interval": ("plain", video("a kite", guidance_interval=[400, 1000], **CLIP), UNDECODED),
    "step cache": ("plain", video("a kite", step_cache=True, **CLIP), UNDECODED),
    "resumed step cache": ("plain", video("a kite", step_cache=True, **CLIP), {"resumed": True, **UNDECODED}),
    "halves, and a shared decoder": ("halves", video("a kite", guidance_interval=[400, 1000], **CLIP), {}),
    "two outputs": ("plain", video("a kite", n=2, **CLIP), {}),
    "strips": ("plain", video("a kite", **CLIP), {"pieces": 2}),
    "resumed video": ("plain", video("a kite", 0, PICTURE, **CLIP), {"resumed": True}),
    "the other branches": ("other", video("a kite", **CLIP), UNDECODED),
    "guardrail": ("guarded", video("a kite", **CLIP | {"size": "32x32"}), {}),
    **{
        name: (each.checkpoint, each.request, UNDECODED)
        for name, each in (modes.MODES | modes.DISTILLED).items()
    },
    "resumed distilled": ("distilled", modes.DISTILLED["distilled"].request, {"resumed": True, **UNDECODED}),
    "control videos": ("halves", video("a", control_videos=controls.uris(7, "seg"), **CHUNKS), {}),
    "a node for sound": ("apart", modes.MODES["sound"].request, UNDECODED),
    "Wan": ("wan", video("a kite", **CLIP), {}),
    "Wan with CLIP": ("wan_image", video("a kite", 0, PICTURE, **CLIP), UNDECODED),
    "Wan's experts": (
        "wan_experts_image",
        video("a kite", 0, PICTURE, **CLIP),
        {"resumed": True, **UNDECODED},
    ),
    "Wan's 5B": ("wan_5b", video("a kite", 0, PICTURE, **CLIP | {"size": "64x64"}), UNDECODED),
    "greedy text": ("llama", Request("text", "", TEXT | {"temperature": 0}), {}),
    "sampled text": ("qwen2", Request("text", "", TEXT | {"temperature": 1, "top_p": 0.9, "top_k": 5}), {}),
    "resumed text": ("qwen3", Request("text", "", TEXT | {"temperature": 0}), {"resumed": True}),
}
# The most in one call, on any rank. Each makes the host wait for the device.
READS = {
    "vae_encoder.read": 0,
    "vae_encoder.read_control": 0,
    "vae_encoder.take_frames": 0,
    "vae_encoder.encode": 2,  # the latents, and CLIP's tokens
    "text_encoder.encode": 1,  # its result
    "dit.prepare": 0,
    "dit.add_controls": 0,
    "dit.start": 0,
    "dit.denoise": 3,  # the snapshot, the check of UniPC's solve, and the step cache's change
    "dit.finish": 1,  # the latents
    "audio_decoder.decode_sound": 1,  # the samples
    "vae_decoder.decode_sound": 1,
    "vae_decoder.start": 0,
    "vae_decoder.decode": 3,  # the frames, and in a clip's last call whether all were finite, and any tail
    "vae_decoder.keep_chunk": 0,
    "vae_decoder.join_chunks": 0,
    "vae_decoder.check_prompt": 0,
    "vae_decoder.check_frames": 0,
    "vae_decoder.write": 0,
    "LLM.prefill": 3,  # the best token, its logit, and for sampling all logits
    "LLM.decode": 3,
}


@pytest.fixture(scope="module")
def ranks_of(tmp_path_factory):
    made = {}

    def deployment(name):
        if name == "guarded":
            checker = {"guardrail_checker": "test.support.cosmos3:Checker"}
            return cosmos3.deployment(cosmos3.checkpoint(), 2, 2, model_kwargs=checker)
        if name == "apart":
            fields = cosmos3.deployment(cosmos3.checkpoint(), 2, 2)
            fields["node_groups"][0]["node_names"].append("audio_decoder")
            return fields
        if name == "halves":
            fields = cosmos3.deployment(cosmos3.checkpoint(), 1, 2, cfg=2)
            fields["node_groups"][1] |= {"ranks": "0-3", "sp_size": 4}
            return fields
        if name in pipelines.WANS:
            return pipelines.deployment(pipelines.checkpoint(name), "wan", 2, 2)
        if name in cosmos3.RECIPES:
            return cosmos3.deployment(cosmos3.checkpoint(name), 2, 2)
        llama.save_checkpoint(folder := tmp_path_factory.mktemp(name), name)
        llama.save_tokenizer(folder)
        groups = [{"node_names": ["LLM"], "ranks": "0-3", "tp_size": 2, "sp_size": 2}]
        fields = {"checkpoint": str(folder), "node_groups": groups, "model_kwargs": {"prefill_tokens": 8}}
        return {"model": "llama", **fields}

    def ranks(name):
        if name not in made:
            model = open_model(deployment(name))
            made[name] = [MetaRank(model, rank) for rank in range(4)]
        return made[name]

    return ranks


def run(ranks, request, *, resumed=False, **options):
    """The most reads of each step."""
    first, *others = ranks
    snapshot = first.run(request, **UNDECODED).snapshots[1] if resumed else None
    trace = first.run(request, snapshot=snapshot, **options).trace
    traces = [trace, *(each.follow(trace).trace for each in others)]
    return {step: max(max(each.reads.get(step, [0])) for each in traces) for step in trace.reads}


def test_every_mode_keeps_to_its_device_and_reads_back_only_what_it_must(ranks_of, subtests):
    most = {}
    for mode, (name, request, options) in MODES.items():
        with subtests.test(mode):
            for step, reads in run(ranks_of(name), request, **options).items():
                most[step] = max(reads, most.get(step, 0))
    assert most == READS


def test_only_a_clips_last_decode_reads_more_than_its_frames(ranks_of):
    assert ranks_of("plain")[0].run(MODES["video"][1]).trace.reads["vae_decoder.decode"] == {1, 2}


@pytest.mark.parametrize("name", ["plain", "distilled", "apart", "halves", "llama", "wan_first_and_last"])
def test_warming_up_keeps_to_the_device(ranks_of, name):
    for rank in ranks_of(name):
        assert rank.warm_up() > 0


def test_no_step_of_any_model_is_left_out():
    steps = {
        f"{node}.{method}"
        for model in MODELS.keys() - {"diffusers"}  # whose code is not ours
        for node, path in model_class(model).nodes.items()
        for method, function in inspect.getmembers(pkgutil.resolve_name(path))
        if hasattr(function, STEP_MARK)
    }
    assert steps == READS.keys()


def on_cpu(x):
    return torch.ones(x.shape, dtype=x.dtype)


def after(function, mistake):
    return lambda *args, **kwargs: mistake(function(*args, **kwargs))


def before(function, mistake):
    """The mistake is made in its first tensor."""

    def changed(*args, **kwargs):
        at = next(at for at, each in enumerate(args) if isinstance(each, torch.Tensor))
        return function(*args[:at], mistake(args[at]), *args[at + 1 :], **kwargs)

    return changed


Cosmos, Llama = transformer.Transformer, llama_transformer.Transformer
MISTAKES = {
    "linear": ("video", Cosmos, "embed", before, on_cpu),
    "addcmul_": ("video", Cosmos, "embed_timesteps", after, on_cpu),
    "conv": ("strips", decoding.StripDecoder, "__call__", before, on_cpu),
    "index": ("greedy text", Vocabulary, "forward", before, on_cpu),
    "gloo": ("video", samplers.UniPC, "history", after, on_cpu),
    "size of its result": ("video", Cosmos, "project", after, lambda x: x + x.nonzero().numel()),
    "got a CPU tensor": ("sampled text", Llama, "logits", before, on_cpu),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(ranks_of, mistake, monkeypatch):
    mode, owner, name, when, change = MISTAKES[mistake]
    checkpoint, request, options = MODES[mode]
    ranks = ranks_of(checkpoint)
    monkeypatch.setattr(owner, name, when(getattr(owner, name), change))
    with pytest.raises(MisplacedTensor, match=mistake):
        run(ranks, request, **options)


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: bool(x.any()), torch.Tensor.cpu])
def test_a_planted_read_is_counted(ranks_of, read, monkeypatch):
    ranks = ranks_of("plain")
    usual = run(ranks, MODES["video"][1])["dit.denoise"]
    monkeypatch.setattr(Cosmos, "project", after(Cosmos.project, lambda x: [read(x), x][1]))
    assert run(ranks, MODES["video"][1])["dit.denoise"] == usual + 2  # guided and not
