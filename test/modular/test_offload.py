"""`offload`: streaming blocks, and when the memory plan asks for it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mstar.cluster.cluster import Cluster
from mstar.conductor.memory_check import MemoryCheck
from mstar.config import ConfigError, load_config
from mstar.layers.blocks import Blocks
from mstar.layers.linear import Linear
from mstar.layers.weights import MetaWeights
from mstar.memory.plan import Planner, Settled
from mstar.mesh import Layout
from mstar.models import ShapeFlags
from mstar.models.registry import load_model
from mstar.protocol.hosts import Prepared
from test.support import cosmos3, pipelines
from test.support.cosmos3_ranks import OneRank, video

GB = 10**9


@pytest.mark.parametrize("model", ["cosmos3", "wan"])
def test_the_pixels_are_the_same_bits(tmp_path, model):
    fields = cosmos3.deployment(cosmos3.checkpoint())
    if model == "wan":
        fields = pipelines.deployment(pipelines.checkpoint("wan_experts"), "wan")
    requests = [video("a kite", seed, size="48x32", num_frames=5, num_inference_steps=4) for seed in (1, 2)]
    held, streamed = (OneRank(fields | {"offload": each}, tmp_path).run(*requests) for each in (False, True))
    assert np.array_equal([each.frames() for each in held], [each.frames() for each in streamed])


@torch.inference_mode()
def test_blocks_take_turns_in_two_slots_and_are_back_on_the_host_after_an_error():
    weights = MetaWeights(torch.float32)
    weights.device, weights.offloads = torch.device("cpu"), True
    blocks = Blocks(weights, (Linear(torch.full((8, 8), float(at))) for at in range(5)))
    on_host = [each.data_ptr() for each in blocks.parameters()]
    values, places = zip(
        *((block.weight.mean().item(), block.weight.data_ptr()) for block in blocks), strict=True
    )
    assert values == (0, 1, 2, 3, 4) and len(set(places)) == 2 and not set(places) & set(on_host)
    with pytest.raises(RuntimeError):
        for block in blocks:
            block(torch.zeros(1, 3))
    assert [each.data_ptr() for each in blocks.parameters()] == on_host


@pytest.mark.parametrize(
    ("name", "size", "frames", "on_host"),
    [("cosmos3_nano", "1280x720", 189, 27), ("wan22_t2v_a14b", "832x480", 81, 65)],
)
def test_it_fits_one_card_of_24_gb(mstar, name, size, frames, on_host):
    def plan(memory, *flags):
        return mstar("plan", name, "--size", size, "--frames", frames, "--device-memory", memory, *flags)[1]

    small, large = (json.loads(plan(memory, "--json")) for memory in ("24GB", "141GB"))
    assert small["fits"] and small["ranks"][0]["offloaded_bytes"] == pytest.approx(on_host * GB, rel=0.05)
    assert large["fits"] and "offloaded_bytes" not in large["ranks"][0]
    assert "of host memory" in plan("24GB") and "set offload: true" in plan("24GB", "--set", "offload=false")
    code, _, table = mstar(
        "suggest", name, "--devices", 1, "--device-memory", "24GB", "--size", size, "--frames", frames
    )
    assert code == 0 and "suggested, offloads" in table


def test_a_request_that_only_offloading_fits_is_told_so(mstar):
    assert (
        "set offload: true"
        in mstar("plan", "wan22_i2v_a14b", "--device-memory", "85GB", "--size", "1280x720")[1]
    )


@pytest.mark.parametrize(("kept", "needed"), [("auto", 28 + 4 * 8), ("false", 110 + 4 * 8)])
def test_a_host_without_room_for_the_blocks_is_refused(kept, needed):
    def check(*gigabytes):
        """Each of two hosts has a replica on four cards."""
        groups = "node_groups=[{node_names: [dit, vae_decoder], ranks: [0, 1, 2, 3, 4, 5, 6, 7], sp_size: 4}]"
        config = load_config("cosmos3_nano", [f"keep_weights={kept}", "device_memory=24GB", groups])
        cluster = Cluster(config, SimpleNamespace(clock=None, host_count=2), None)
        for host, each in enumerate(gigabytes):
            cluster.present[host] = Prepared("a", "cuda", None, {}, available_bytes=each * GB)
        return MemoryCheck.of(load_model(config), cluster)

    assert check(needed, needed)
    with pytest.raises(ConfigError, match="of host 1's memory"):
        check(needed, needed - 2)


def test_what_a_rank_finds_free_takes_the_place_of_the_flat_margin():
    model = load_model(load_config("cosmos3_nano"))
    model.measure()
    planner, layout = Planner(model, "cuda"), Layout.of(model.config)
    shape = planner.requests.planned_shape(ShapeFlags(size="1280x720", frames=189))

    def plan(free, instances=None):
        settled = Settled(layout.instances_on(0) if instances is None else instances, False, free)
        return planner.plan(layout, lambda _: 80 * GB, {0: settled}).ranks[0]

    assert plan(40 * GB).at_rest == 40 * GB and plan(40 * GB).fits(shape)
    assert not plan(2 * GB).fits(shape)
    assert plan(2 * GB, instances=()).fits(shape)  # it was measured on another mesh
