"""The memory plan: its profiles against runs on the meta device at other sizes, and `mstar plan`."""

import dataclasses
import json
import re

import pytest
from transformers import AutoConfig

from mstar.config import DeploymentConfig, bundled_configs
from mstar.memory.plan import Planner
from mstar.mesh import Layout
from mstar.models import Request, ShapeFlags
from mstar.models.cosmos3 import published as shipped
from mstar.models.cosmos3.architecture import Cosmos3Architecture
from mstar.models.registry import load_model
from mstar.scheduler.memory_ledger import fit_together
from test.support import controls, cosmos3, llama, modes
from test.support.cosmos3_ranks import open_model, video
from test.support.meta import MetaRank
from test.support.published import configs_of

GB = 10**9
NANO_720P = "cosmos3_nano_tp2", "--size", "1280x720", "--frames", 189


def published(name, folder, tp, sp, cfg=1):
    """A change to the nodes that fails these tests needs `python -m test.support.published`."""
    folder = configs_of(name, folder)
    fields = cosmos3.deployment(folder, tp, sp, cfg, dtype="bfloat16", device="cuda")
    if cfg > 1:  # as `mstar suggest` has it
        fields["node_groups"][1] |= {"ranks": fields["node_groups"][0]["ranks"], "sp_size": cfg * sp * tp}
    return open_model(fields)


def usage_of(model, request, limit=None):
    planner = Planner(model, "cuda")
    plan = planner.plan(Layout.of(model.config), lambda _: limit)
    return plan.ranks[0].usage(planner.requests.shape_of(model.accept(request)))


@pytest.mark.parametrize(
    ("name", "tp", "sp", "size", "frames"),
    [
        ("Nano", 1, 1, "320x192", 9),
        ("Nano", 2, 1, "1280x720", 189),
        ("Nano", 2, 2, "1920x1088", 1),
        ("Super", 2, 4, "1280x720", 189),
        ("Super", 16, 1, "832x480", 33),
        ("Super", 3, 5, "832x480", 81),
    ],
)
def test_the_transformers_plan(name, tp, sp, size, frames, tmp_path):
    model = published(f"nvidia/Cosmos3-{name}", tmp_path, tp, sp)
    request = Request("video" if frames > 1 else "image", "a kite", {"size": size, "num_inference_steps": 4})
    request.params["num_frames"] = frames
    trace = MetaRank(model, 0).run(request, until="vae_decoder.start").trace
    usage = usage_of(model, request)
    peak = max(each for step, each in trace.peak_bytes.items() if step.startswith("dit."))
    assert usage.lasting["kv"] + usage.phases["activations"] == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(("tp", "sp"), [(1, 1), (2, 2)])
def test_the_plan_of_a_long_prompt_for_a_small_image(tp, sp, tmp_path):
    model = published("nvidia/Cosmos3-Nano", tmp_path, tp, sp)
    request = Request("image", "k" * 4000, {"size": "512x512", "num_inference_steps": 2})
    trace, usage = MetaRank(model, 0).run(request, until="vae_decoder.start").trace, usage_of(model, request)
    peak = max(each for step, each in trace.peak_bytes.items() if step.startswith("dit."))
    assert usage.lasting["kv"] + usage.phases["activations"] == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(
    ("size", "frames", "limit", "strips"),
    [("320x192", 13, None, 1), ("1280x720", 13, 22 * GB, 3), ("1024x1024", 1, None, 1)],
)
def test_the_vaes_plan(size, frames, limit, strips, tmp_path):
    model = published("nvidia/Cosmos3-Nano", tmp_path, 2, 1)
    fields, files = {"size": size, "num_inference_steps": 1}, (cosmos3.encoded(cosmos3.photo()),)
    request = (
        video("a", 0, files, num_frames=frames, **fields) if frames > 1 else Request("image", "a", fields)
    )
    usage = usage_of(model, request, limit)
    assert usage.pieces == {"vae_decoder": strips}
    peaks = MetaRank(model, 0).run(request, pieces=strips).trace.peak_bytes
    assert usage.lasting["kv"] + usage.phases["decoding"] == pytest.approx(
        peaks["vae_decoder.decode"], rel=0.1
    )
    assert usage.phases.get("encoding", 0) == pytest.approx(peaks["vae_encoder.encode"], rel=0.1)


def test_the_plan_of_halves_the_step_cache_and_a_shared_decode(tmp_path):
    model = published("nvidia/Cosmos3-Nano", tmp_path, 1, 2, cfg=2)
    request = video("a kite", size="1280x720", num_frames=13, num_inference_steps=4, step_cache=True)
    usage, peaks = usage_of(model, request), MetaRank(model, 0).run(request)
    for phase, step in (("activations", "dit.denoise"), ("decoding", "vae_decoder.decode")):
        assert usage.lasting["kv"] + usage.phases[phase] == pytest.approx(
            peaks.trace.peak_bytes[step], rel=0.1
        )
    assert usage.phases["decoding"] < 0.3 * 9.9 * GB  # of the decode on one rank


def test_the_plan_of_a_clip_and_of_sound(tmp_path):
    model = published("nvidia/Cosmos3-Nano", tmp_path, 2, 1)
    fields = {
        "size": "832x480",
        "num_frames": 17,
        "num_inference_steps": 1,
        "generate_sound": True,
        "sound_duration": 8,
    }
    fields |= {"condition_frame_indexes_vision": [0, 3], "output_format": "mp4"}
    request = video("a", 0, modes.MODES["video-to-video"].files, **fields)
    rank, usage = MetaRank(model, 0), usage_of(model, request)
    peaks = rank.run(request, until="vae_decoder.start").trace.peak_bytes
    assert usage.phases["encoding"] == pytest.approx(peaks["vae_encoder.encode"], rel=0.1)
    assert usage.phases["sound"] == pytest.approx(peaks["vae_decoder.decode_sound"], rel=0.1)
    held = MetaRank(model, 0).run(request, until="dit.prepare").trace.held_bytes
    assert usage.between_steps == pytest.approx(held, rel=0.1)


def test_the_plan_of_control_videos(tmp_path):
    model = published("nvidia/Cosmos3-Nano", tmp_path, 2, 2)
    fields = {
        "size": "832x480",
        "num_inference_steps": 3,
        "control_guidance": 2,
        "num_video_frames_per_chunk": 9,
    }
    request = video("a kite", control_videos=controls.uris(13, "edge", "depth"), **fields)
    peaks, usage = (
        MetaRank(model, 0).run(request, until="vae_decoder.start").trace.peak_bytes,
        usage_of(model, request),
    )
    assert usage.lasting["kv"] + usage.phases["activations"] == pytest.approx(peaks["dit.denoise"], rel=0.15)
    assert usage.phases["encoding"] == pytest.approx(peaks["vae_encoder.encode"], rel=0.1)


def test_the_plan_of_actions(tmp_path):
    model = published("nvidia/Cosmos3-Nano", tmp_path, 2, 2)
    request = dataclasses.replace(
        modes.MODES["policy"].request, files=(cosmos3.encoded(cosmos3.photo(640, 400)),)
    )
    peaks = MetaRank(model, 0).run(request).trace.peak_bytes
    usage = usage_of(model, request)
    assert "decoding" not in usage.phases
    assert usage.peak == pytest.approx(max(peaks.values()), rel=0.15)


@pytest.mark.parametrize(("tp", "sp", "tokens"), [(1, 1, 300), (2, 2, 3000), (4, 1, 8000)])
def test_llamas_plan(tp, sp, tokens, tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}
    shape |= {"num_key_value_heads": 8, "num_hidden_layers": 2, "max_position_embeddings": 8192}
    AutoConfig.for_model("llama", **shape).save_pretrained(tmp_path)
    llama.save_tokenizer(tmp_path)
    groups = [{"node_names": ["LLM"], "ranks": [*range(tp * sp)], "tp_size": tp, "sp_size": sp}]
    model = open_model({"model": "llama", "checkpoint": str(tmp_path), "node_groups": groups})
    request = Request("text", "", {"prompt_token_ids": [1] * tokens, "max_tokens": 2, "ignore_eos": True})
    peak = max(MetaRank(model, 0).run(request).trace.peak_bytes.values())
    assert usage_of(model, request).peak == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize(("limit", "together"), [(48 * GB, 8), (40 * GB, 1)])
def test_replicas_that_share_a_decoder_all_work_where_one_decode_fits_beside_a_step(limit, together):
    groups = [{"node_names": ["dit"], "ranks": "0-7"}, {"node_names": ["vae_decoder"], "ranks": [0]}]
    planner = Planner(load_model(DeploymentConfig(model="cosmos3", node_groups=groups)), "cuda")
    rank = planner.plan(Layout.of(planner.model.config), lambda _: limit).ranks[0]
    usage = rank.usage(planner.requests.planned_shape(ShapeFlags("1280x720", 189)))
    assert sum(fit_together([usage] * count, rank.room) for count in range(1, 9)) == together


def test_the_tiny_shapes_are_those_of_the_checkpoint():
    built, tiny = Cosmos3Architecture.read(cosmos3.checkpoint()), shipped.ARCHITECTURES[shipped.TINY]
    assert shipped.profile_of(built, 4) == shipped.profile_of(tiny, 4) is not None
    assert shipped.profile_of(Cosmos3Architecture.read(cosmos3.checkpoint("other")), 4) is None


class TestThePlanCommand:
    @pytest.fixture
    def plan(self, mstar):
        def run(*arguments):
            code, output, errors = mstar("plan", *arguments, "--json")
            assert code == 0, errors
            return json.loads(output)

        return run

    def test_nanos_720p_fits_tp_2_on_24_gb_by_decoding_in_pieces(self, plan):
        whole, cut = plan(*NANO_720P), plan(*NANO_720P, "--device-memory", "24GB")
        assert whole["fits"] is None and whole["ranks"][0]["peak_bytes"] > 25.5 * GB
        assert cut["fits"] and cut["ranks"][0]["pieces"]["vae_decoder"] > 1
        assert max(rank["peak_bytes"] for rank in cut["ranks"]) <= 24 * GB
        assert set(cut["ranks"][0]["memory"]) == {
            "weights",
            "kv",
            "activations",
            "decoding",
            "guardrail",
            "margin",
        }

    @pytest.mark.parametrize(
        ("flags", "phases"),
        [
            (["--sound"], {"sound", "decoding"}),
            (["--input-frames", 5], {"encoding", "decoding"}),
            (["--actions", 16], {"encoding"}),
        ],
    )
    def test_each_mode_has_its_phases_and_fits_24_gb(self, plan, flags, phases):
        planned = plan(*NANO_720P, "--device-memory", "24GB", *flags)
        assert (
            planned["fits"]
            and planned["ranks"][0]["memory"].keys() & {"sound", "encoding", "decoding"} == phases
        )

    def test_a_request_past_the_limits_is_named(self, mstar, caplog):
        assert "past its limits" not in mstar("plan", *NANO_720P)[2] + caplog.text
        assert "past its limits" in mstar("plan", *NANO_720P, "--size", "4096x4096")[2] + caplog.text

    def test_each_piece_of_advice_is_enough(self, plan):
        short = plan(*(held := (*NANO_720P, "--set", "offload=false")), "--device-memory", "20GB")
        assert short["fits"] is False and "which has 20.0 GB" in short["shortage"]
        advice = "\n".join(short["advice"])
        mesh = re.search(r"give dit tp_size: (\d+) and sp_size: (\d+), on (\d+)", advice)
        groups = cosmos3.deployment("", int(mesh[1]), int(mesh[2]))["node_groups"]
        size, frames = re.search(r"at most a (\S+) video of (\d+)", advice).groups()
        for change in (
            ("--set", f"node_groups={json.dumps(groups)}"),
            ("--size", size, "--frames", frames),
            ("--set", re.search(r"set (offload: true)", advice)[1].replace(": ", "=")),
            ("--device-memory", re.search(r"devices of (.* GB)", advice)[1]),
        ):
            assert plan(*held, "--device-memory", "20GB", *change)["fits"], change

    @pytest.mark.parametrize(
        "name", [each for each in bundled_configs() if re.match("cosmos3_(?!demo)", each)]
    )
    def test_every_bundled_cosmos3_file_is_planned_offline(self, plan, name, monkeypatch, tmp_path):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        assert all(rank["peak_bytes"] > rank["weight_bytes"] > 0 for rank in plan(name)["ranks"])

    @pytest.mark.parametrize(
        ("flag", "value", "cause"),
        [("--size", "big", "--size"), ("--frames", 0, "--frames"), ("--device-memory", "lots", "24GB|80GB")],
    )
    def test_a_bad_flag_is_named(self, mstar, flag, value, cause):
        code, _, errors = mstar("plan", "cosmos3_nano_tp2", flag, value)
        assert code == 2 and re.search(cause, errors)


@pytest.mark.parametrize(
    ("spelling", "count"), [("24GB", 24 * GB), ("24 gb", 24 * GB), ("1.5GiB", 3 * 2**29), (24 * GB, 24 * GB)]
)
def test_device_memory_is_read_as_people_write_it(spelling, count):
    assert DeploymentConfig(**cosmos3.deployment("x", device_memory=spelling)).device_memory == count
