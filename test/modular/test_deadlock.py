"""The deadlock check by itself. distributed/test_real_names.py holds it to real gloo."""

import json
import random
import subprocess
import sys
import time

import pytest

from mstar.cli.explain import explain
from mstar.config import ConfigError
from mstar.mesh import Domain, Layout, Placement, Step
from mstar.mesh.deadlock import NAMINGS, check_deadlock, steps_in_order
from test.support.meshes import mesh, overlapping, random_deployment

OLD_ORDERS = ["interleaved", "devices_first"]


def steps_of(layout, order="planned", strategy="two_pass"):
    return [steps_in_order(order, layout.groups, rank, strategy) for rank in range(layout.world_size)]


def test_the_planned_order_starts_on_thousands_of_random_layouts():
    targets = [
        ("cpu", "two_pass"),
        ("cuda", "two_pass"),
        ("cpu", "mixed"),
        ("cuda", "mixed"),
        ("xpu", "mixed"),
    ]
    for seed in range(3000):
        layout = Layout.of(random_deployment(random.Random(seed), 12))
        device, strategy = targets[seed % len(targets)]
        for naming in NAMINGS:
            assert check_deadlock(steps_of(layout, strategy=strategy), device, naming).starts, seed


def test_the_old_orders_hang_exactly_where_members_name_a_group_differently():
    hangs = 0
    for seed in range(1000):
        layout = Layout.of(random_deployment(random.Random(seed), 8))
        outcome = check_deadlock(steps_of(layout, OLD_ORDERS[seed % 2]), "cpu", NAMINGS[seed // 2 % 2])
        names = {(call.step, call.name) for calls in outcome.calls for call in calls}
        assert outcome.clashes or bool(outcome.waits) == (len(names) > 2 * len(layout.groups)), seed
        assert all(wait.absent and set(wait.absent) <= set(wait.call.step.ranks) for wait in outcome.waits)
        hangs += bool(outcome.waits)
    assert 100 < hangs < 900


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("order", OLD_ORDERS)
def test_two_axes_hang_and_one_does_not(order, device, naming):
    for config in (mesh(2, 2), mesh(2, 4), mesh(4, 2)):
        assert check_deadlock(steps_of(Layout.of(config), order), device, naming).waits
    for config in (mesh(2, 1), mesh(1, 2), mesh(8, 1), mesh(1, 4), mesh(2, 1, range(8))):
        assert check_deadlock(steps_of(Layout.of(config), order), device, naming).starts


def test_on_cuda_bystanders_hang_in_the_split():
    outcome = check_deadlock(steps_of(Layout.of(mesh(2, 2)), "interleaved"), "cuda", "2.13")
    assert [(wait.ranks, wait.call.step, wait.inside, wait.absent) for wait in outcome.waits] == [
        ([0], Step("twin", (0, 2)), "gloo", [2]),
        ([1, 3], Step("device", (1, 3)), "split", [0, 2]),
        ([2], Step("twin", (0, 2)), "gloo", [0]),
    ]
    assert [wait.call.counter for wait in outcome.waits if wait.inside == "gloo"] == [4, 2]


def test_a_non_member_that_skips_an_ordinary_group_hangs_only_a_bound_one():
    steps = [[Step("device", (0, 1))]] * 2 + [[]]
    assert check_deadlock(steps, "cpu", "2.13").starts
    assert [wait.absent for wait in check_deadlock(steps, "cuda", "2.13").waits] == [[2]]


def test_conflicting_orders_hang():
    steps = [
        [Step("twin", tuple(sorted((rank, (rank + side) % 3)))) for side in (1, -1)] for rank in range(3)
    ]
    assert [wait.absent for wait in check_deadlock(steps, "cpu", "2.13").waits] == [[1], [2], [0]]


def test_only_2_14_lets_a_members_only_group_upset_ordinary_names():
    steps = [[Step("twin", (0, 1)), Step("device", (1, 2))]] * 3
    assert [check_deadlock(steps, "cpu", naming).starts for naming in NAMINGS] == [True, False]


def test_two_groups_under_one_name_do_not_count_as_starting():
    config = overlapping([(0, 3), (1, 2), (1, 2, 3), (4, 5)])
    layout = Layout.of(config)
    one_world = Placement(layout, (range(6),), (Domain(0, tuple(range(6)), layout.instances),))
    explanation = explain(one_world, "two_pass", "cpu", "interleaved", "2.14")
    assert not explanation.starts
    assert 'of (1, 2, 3) and the device group of (4, 5) are both named "4"' in explanation.text()


def test_on_2_14_members_of_different_groups_connect_to_each_other():
    outcome = check_deadlock(steps_of(Layout.of(mesh(2, 2)), "interleaved"), "cpu", "2.14")
    assert [(first.step.ranks, other.step.ranks) for first, other in outcome.clashes] == [((0, 2), (1, 3))]
    assert [wait.call.step.kind for wait in outcome.waits] == ["twin", "device", "device", "twin"]


def test_2_16_names_its_groups_as_2_14_does():
    old, new = (
        explain(Placement.of(mesh(2, 2)), "two_pass", "cuda", "interleaved", v) for v in ("2.14", "2.16")
    )
    assert new.as_json()["torch"] == {"2.16": old.as_json()["torch"]["2.14"]}
    assert new.verdict().startswith("On torch 2.16 it hangs")


def test_the_explanation_shows_names_rank_by_rank_and_who_waits():
    placement = Placement.of(mesh(2, 2))
    planned = explain(placement, "two_pass", "cuda", "planned", None)
    assert planned.starts
    assert planned.text().endswith("On torch 2.9 to 2.13 it starts.\nOn torch 2.14 to 2.16 it starts.")
    assert '  rank 2\n    step 2: the twin of (0, 2) is "1f107ed8" (counter 2)\n' in planned.text()

    old = explain(placement, "two_pass", "cuda", "interleaved", "2.13")
    assert 'rank 0 waits at the twin of (0, 2) as "314d52af" (counter 4) for rank 2' in old.text()
    assert "rank 1 and rank 3 wait in the split for the device group of (1, 3)" in old.text()
    report = json.loads(json.dumps(old.as_json()))
    assert (report["starts"], list(report["torch"])) == (False, ["2.13"])
    assert [wait["waiting_for"] for wait in report["torch"]["2.13"]["waits"]] == [[2], [0, 2], [0]]


@pytest.mark.parametrize(
    ("device", "order", "naming", "words"),
    [
        ("xpu", "interleaved", None, "cannot exist on XPU"),
        ("cpu", "any", None, "order"),
        ("cpu", "planned", "1", "torch release"),
    ],
)
def test_what_cannot_be_explained_is_refused(device, order, naming, words):
    with pytest.raises(ConfigError, match=words):
        explain(Placement.of(mesh(2, 2)), "mixed", device, order, naming)


def test_the_work_for_each_step_does_not_grow_with_the_mesh():
    def seconds_per_step(world_size):
        steps = steps_of(Layout.of(mesh(8, 16, range(world_size))))
        began = time.process_time()
        assert check_deadlock(steps, "cuda", "2.14").starts
        return (time.process_time() - began) / sum(map(len, steps))

    # 64 times the steps: work in proportion to steps x ranks would show as 8.
    assert min(seconds_per_step(1024) for _ in range(2)) < 4 * min(seconds_per_step(128) for _ in range(3))


def test_explaining_needs_no_torch():
    code = "import sys, mstar.cli.explain; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
