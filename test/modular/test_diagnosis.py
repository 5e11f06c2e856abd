"""Who is blamed, for snapshots that real processes reach only by chance."""

import pytest

from mstar.mesh import Step
from mstar.protocol.ranks import Failed, Heartbeat, Hello, Progress
from mstar.supervisor.diagnosis import RankSnapshot
from mstar.supervisor.fault import FaultKind
from mstar.supervisor.rank_state import RankState
from mstar.supervisor.steps import RunningStep

GROUPS = [(0, 1), (0, 2), (1, 3), (2, 3)]
STEPS = [Step(kind, group) for kind in ("twin", "device") for group in GROUPS]


def snapshot_of(*reports_by_rank, running=()):
    ranks = [RankState(rank, 0, 0.0) for rank in range(len(reports_by_rank))]
    for state, reports in zip(ranks, reports_by_rank, strict=True):
        for report in reports:
            state.apply(report, 0.0)
    return RankSnapshot(dict(enumerate(ranks)), running, STEPS, now=40.0)


def at(phase, steps_done=0):
    return [Hello("cpu", None), Progress(phase, steps_done)]


def test_the_rank_behind_in_group_creation_is_named_with_who_waits():
    snapshot = snapshot_of(
        at("cpu_groups", 1), at("device_groups", 4), at("cpu_groups", 0), at("cpu_groups", 3)
    )
    assert (
        snapshot.startup_delay().reason
        == "rank 2 has not reached the twin of (0, 2) after 40 s; rank 0 waits for it"
    )


def test_ranks_that_have_not_launched_are_named():
    snapshot = snapshot_of(at("rendezvous"), [], at("rendezvous"), [])
    assert snapshot.startup_delay().reason == (
        "rank 1 and rank 3 have not reached the rendezvous after 40 s; rank 0 and rank 2 wait for them"
    )


def denoising(*counts):
    step = RunningStep(7, "dit.denoise", (0, 1, 2, 3), 0.0)
    beats = [
        [Heartbeat(collectives=dict(zip([group for group in GROUPS if rank in group], own, strict=True)))]
        for rank, own in enumerate(counts)
    ]
    return snapshot_of(*beats, running=[step]), step


@pytest.mark.parametrize(
    ("counts", "culprits"),
    [
        # Rank 3 is behind rank 1 only because it waits for rank 2.
        ([(6, 6), (6, 6), (5, 5), (5, 6)], [2]),
        # On a GPU the others queue their whole step.
        ([(72, 72), (3, 3), (72, 72), (72, 72)], [1]),
        # Nobody is behind: all are as slow as each other.
        ([(5, 5)] * 4, [0, 1, 2, 3]),
    ],
)
def test_the_lowest_count_of_collectives_is_the_culprit(counts, culprits):
    snapshot, step = denoising(*counts)
    assert snapshot.stall_in(step).ranks == culprits


def test_a_rank_whose_collective_timed_out_is_not_blamed_for_it():
    snapshot, step = denoising((6, 6), (6, 6), (5, 5), (5, 6))
    snapshot.ranks[0].apply(Failed("CollectiveError", "timed out", "", step.id, is_secondary=True), 40.0)
    fault = snapshot.secondary_error_of(snapshot.ranks[0])
    assert (fault.ranks, fault.kind) == ([2], FaultKind.STALLED)
