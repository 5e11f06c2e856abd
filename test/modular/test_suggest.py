"""`mstar suggest`, and its figures against real runs."""

import json
import math
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from mstar.config import DeploymentConfig, bundled_configs, load_config
from mstar.distributed import GlobalParallelConfig
from mstar.layers import cpu
from mstar.models import RequestState
from mstar.models.diffusion.memory import Shape
from mstar.models.memory import Place
from test.support import cosmos3
from test.support.cosmos3_ranks import load_nodes, open_model
from test.support.ranks import run_ranks

P720 = "--size", "1280x720", "--frames", 189
CLIP = Shape(320, 352, 17, (7, 3))  # 550 tokens


@pytest.fixture
def suggest(mstar, tmp_path):
    """The first entry of the file, and the comparison. `mstar plan` must agree that the file fits."""

    def run(model, devices, memory, *flags):
        code, text, table = mstar("suggest", model, "--devices", devices, "--device-memory", memory, *flags)
        assert code == 0, table
        (file := tmp_path / "suggested.yaml").write_text(text)
        plan = json.loads(mstar("plan", file, "--json", "--device-memory", memory)[1])
        assert (plan["fits"], plan["world_size"], plan["warnings"]) == (True, devices, [])
        entry = load_config(file).node_groups[0]
        return (entry.cfg_size, entry.sp_size, entry.tp_size), table

    return run


@pytest.mark.parametrize(
    ("model", "devices", "memory", "cfg_sp_tp"),
    [
        ("cosmos3", 1, "80GB", (1, 1, 1)),
        ("cosmos3", 3, "80GB", (1, 3, 1)),
        ("cosmos3", 4, "80GB", (2, 2, 1)),  # the fastest in published runs
        ("cosmos3_super", 8, "141GB", (2, 4, 1)),  # likewise
        ("cosmos3", 4, "24GB", (2, 1, 2)),
        ("cosmos3_super", 8, "48GB", (2, 1, 4)),
        ("cosmos3", 128, "80GB", (2, 32, 1)),  # two replicas, for want of heads
    ],
)
def test_the_best_mesh_that_fits(suggest, model, devices, memory, cfg_sp_tp):
    assert suggest(model, devices, memory, *P720)[0] == cfg_sp_tp


def test_the_comparison_ranks_the_meshes_and_says_why_one_is_out(suggest):
    rows = [" ".join(line.split()) for line in suggest("cosmos3", 4, "24GB", *P720)[1].splitlines()[2:-1]]
    assert rows[0].startswith("CFG 2 x TP 2 ") and rows[0].endswith("1.00x suggested")
    assert rows[1].startswith("SP 2 x TP 2 ") and " 34.3 GB " in rows[1]
    assert rows[2].startswith("TP 4 ") and " 78.1 GB " in rows[2]
    assert [row.endswith("offloads 27.4 GB to the host") for row in rows[3:]] == [True, True]


def test_replicas_win_where_one_mesh_would_wait_for_the_network(suggest):
    mesh, table = suggest("cosmos3", 32, "80GB", "--size", "1024x1024", "--frames", 17)
    assert mesh == (2, 8, 1) and "CFG 2 x SP 8, 2 replicas" in table


def test_it_says_when_fewer_devices_would_be_faster(suggest):
    assert "--devices 4 would be faster, as CFG 2 x TP 2." in suggest("cosmos3", 5, "24GB")[1]
    assert "would be faster" not in suggest("cosmos3", 4, "24GB")[1]


def test_tp_stays_inside_a_host_even_where_nothing_else_fits(mstar):
    code, text, errors = mstar(
        "suggest", "cosmos3_super", "--devices", 2, "--nnodes", 2, "--device-memory", "13GB"
    )
    assert (code, text) == (2, "")
    assert "TP would span hosts" in errors and "use fewer hosts" in errors


def test_a_text_model_gets_the_smallest_mesh_that_fits(suggest, tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    shape |= {"num_key_value_heads": 8, "num_hidden_layers": 80, "vocab_size": 128256}
    AutoConfig.for_model("llama", **shape).save_pretrained(tmp_path)
    mesh, table = suggest("llama", 8, "80GB", "--checkpoint", tmp_path)
    assert mesh == (1, 1, 2) and "TP 2, 4 replicas" in table


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["cosmos3_super", "--devices", 1, "--device-memory", "14GB"],
            "has 14.0 GB. Do one of these: use 2 devices",
        ),
        (["cosmos", "--devices", 1], "did you mean cosmos3"),
        (["examples.embedder.flow:Embedder", "--devices", 1], "has no memory plan"),
        (["cosmos3", "--devices", 3, "--nnodes", 2], "3 devices do not divide among 2 hosts"),
        (["cosmos3", "--devices", 2, "--size", "big"], "--size: should be WIDTHxHEIGHT"),
        (["cosmos3", "--devices", 2, "--device-memory", "much"], "--device-memory"),
        (["cosmos3", "--devices", 2, "--checkpoint", "/nowhere"], "config.json files of /nowhere"),
    ],
)
def test_what_cannot_be_suggested_prints_no_file(mstar, arguments, words):
    code, text, errors = mstar("suggest", *arguments)
    assert (code, text, words in errors) == (2, "", True), errors


@pytest.mark.parametrize("name", [name for name in bundled_configs() if name.endswith("gpu")])
def test_a_bundled_best_file_is_what_is_suggested(mstar, name):
    config = load_config(name)
    checkpoint = ["--checkpoint", config.checkpoint] if config.checkpoint else []
    suggested = mstar("suggest", config.model, "--devices", config.world_size, *checkpoint)[1]
    assert bundled_configs()[name].read_text().endswith(suggested[suggested.index("node_groups:") :])


def one_step(rank, fields, folder):
    """The bytes that this process writes to its sockets in a step, and the FLOPs of its products."""
    config = DeploymentConfig.model_validate(fields)
    view = GlobalParallelConfig(config).per_worker_config[f"worker-{rank}"]
    view.init_dist(f"file://{folder}/store", torch.device("cpu"))
    dit, state = load_nodes(config, view)["dit"], RequestState(0, Path())
    with torch.inference_mode():
        request = {"width": CLIP.width, "height": CLIP.height, "num_frames": CLIP.frames}
        dit.prepare(state, request, [[1] * each for each in CLIP.prompts])
        dit.start(state, 0)
        dit.denoise(state)
        before = psutil.Process().io_counters().write_chars
        dit.denoise(state)
        sent = psutil.Process().io_counters().write_chars - before
        attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention_flops}
        cpu.MANY_TOKENS = math.inf  # the counter does not see numpy's products
        with FlopCounterMode(display=False, custom_mapping=attention) as counter:
            dit.denoise(state)
    return sent, counter.get_total_flops()


def attention_flops(q, k, *_, **__):
    return 4 * q.numel() * k[-2]


@pytest.mark.parametrize(("cfg", "sp", "tp"), [(2, 1, 1), (1, 3, 1), (1, 1, 3), (2, 2, 2)])
def test_the_bytes_and_the_flops_are_those_of_a_real_step(cfg, sp, tp, tmp_path):
    fields = cosmos3.deployment(cosmos3.checkpoint(), tp, sp, cfg)
    (model := open_model(fields)).measure()
    workload = model.workload()
    for rank, (sent, flops) in enumerate(run_ranks(cfg * sp * tp, one_step, fields, tmp_path)):
        work = workload.step(CLIP, Place(tp, sp, rank, cfg))
        assert sum(work.sent.values()) == pytest.approx(
            sent, rel=0.2 if rank else 0.02
        )  # the first is measured
        assert work.flops == pytest.approx(flops, rel=0.15)
