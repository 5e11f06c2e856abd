"""Ranks check in through the store before each blocking call, so that a hang has a name."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta

from torch.distributed import DistError, Store

from mstar.distributed.errors import GroupStartupError
from mstar.distributed.verdicts import Meeting, Verdict, absence, disagreement
from mstar.distributed.watchdog import Watchdog

# How long ranks that fail together get to say so, and to read why.
SETTLE_S = 1.0
ALL_PRESENT = b"present"


class StoreLostError(GroupStartupError):
    """The connection to the store broke."""


class RollCall:
    """One rank's part in the check-ins on one store.

    A rank records where it is under `at/RANK` and waits for the meeting's outcome. The last to arrive
    writes "present". The first to time out works out who is missing, and writes that verdict to every
    meeting that is held up by the same ranks.
    """

    def __init__(
        self, store: Store, rank: int, world_size: int, timeout_s: float, watchdog: Watchdog
    ) -> None:
        self._store = store
        self._rank = rank
        self._world = range(world_size)
        self._timeout_s = timeout_s
        self._watchdog = watchdog

    def next_turn(self, topic: str) -> int:
        """How often this rank has begun `topic`. The count lasts as long as the keys that it keeps apart."""
        with self._using_store("the rendezvous"):
            return self._store.add(f"turns/{topic}/{self._rank}", 1)

    def meet(self, key: str, label: str, members: Sequence[int] | None = None) -> None:
        """Wait until all `members`, by default all ranks, have come to the meeting `key`."""
        self._attend(Meeting(key, label, None if members is None else list(members)), self._timeout_s)

    def agree(self, key: str, label: str, facts: Mapping[str, str], number: int = 0) -> int:
        """Meet all ranks and compare their facts. Returns the largest of their numbers."""

        def read(ranks: Sequence[int]) -> dict[int, tuple[dict[str, str], int]]:
            values = self._store.multi_get([f"{key}/facts/{rank}" for rank in ranks])
            return {rank: json.loads(value) for rank, value in zip(ranks, values, strict=True)}

        def compare(ranks: Sequence[int]) -> Verdict | None:
            said = read(ranks)
            self._store.set(f"{key}/largest", str(max(number for _, number in said.values())))
            return disagreement({rank: facts for rank, (facts, _) in said.items()})

        with self._using_store(label):
            self._store.set(f"{key}/facts/{self._rank}", json.dumps([facts, number]))
        self._attend(Meeting(key, label, None), self._timeout_s, compare)
        with self._using_store(label):
            return int(self._store.get(f"{key}/largest"))

    @contextlib.contextmanager
    def together(self, key: str, label: str, members: Sequence[int] | None = None) -> Iterator[None]:
        """Meet, then run a blocking call. If it fails, the members that never report back are named."""
        self.meet(key, label, members)
        began = time.monotonic()
        stuck = f"{label} did not finish within {self._timeout_s:g} s on rank {self._rank}"
        self._watchdog.expect(
            self._timeout_s,
            GroupStartupError(
                f"{stuck}, though all had checked in: the store or a rank in the backend is frozen"
            ),
        )
        try:
            yield
        except GroupStartupError:
            raise
        except RuntimeError as error:
            failure = f"{label} failed on rank {self._rank}: {error}"
            inquest = Meeting(f"{key}/failed", label, None if members is None else list(members), failure)
            left = max(0.0, began + self._timeout_s - time.monotonic())
            self._attend(inquest, left + SETTLE_S / 2)
            raise GroupStartupError(failure) from error

    def _attend(
        self,
        meeting: Meeting,
        timeout_s: float,
        compare: Callable[[Sequence[int]], Verdict | None] | None = None,
    ) -> None:
        members = meeting.members or self._world
        with self._using_store(meeting.label, timeout_s):
            self._store.set(f"at/{self._rank}", json.dumps(meeting))
            is_last = self._store.add(f"{meeting.key}/arrived", 1) >= len(members)
            # Ranks that disagree on the world size also count differently.
            if is_last and (not compare or self._store.check([f"{meeting.key}/facts/{r}" for r in members])):
                verdict = compare(members) if compare else None
                outcome = self._conclude(meeting, verdict)
            elif self._wait_for([f"{meeting.key}/outcome"], timeout_s):
                outcome = self._store.get(f"{meeting.key}/outcome")
            else:
                outcome = self._investigate(meeting, compare)
            if outcome != ALL_PRESENT:
                raise self._leave(Verdict(*json.loads(outcome)))

    def _conclude(self, meeting: Meeting, verdict: Verdict | None) -> bytes:
        """Write the outcome unless there is one. Returns the one that holds."""
        outcome = json.dumps(verdict) if verdict else ALL_PRESENT.decode()
        return self._store.compare_set(f"{meeting.key}/outcome", "", outcome)

    def _investigate(
        self, meeting: Meeting, compare: Callable[[Sequence[int]], Verdict | None] | None
    ) -> bytes:
        self._expect_answer(meeting.label, 2 * SETTLE_S)
        if not compare and not meeting.failure:
            # Ranks held up inside torch by the same culprit are timing out about now.
            self._wait_for([f"{meeting.key}/outcome"], SETTLE_S)
        waiting = dict(self._waiting_ranks())
        if self._rank not in waiting:
            return self._store.get(f"{meeting.key}/outcome")
        present = [rank for rank, at in waiting.items() if at.key == meeting.key]
        verdict = compare(present) if compare else None
        verdict = verdict or absence(self._rank, waiting, self._world, self._timeout_s)
        for held_up in {waiting[rank].key: waiting[rank] for rank in verdict.waiting}.values():
            self._conclude(held_up, verdict)
        return self._conclude(meeting, verdict)

    def _waiting_ranks(self) -> Iterator[tuple[int, Meeting]]:
        for rank in self._world:
            if self._store.check([f"at/{rank}"]):
                meeting = Meeting(*json.loads(self._store.get(f"at/{rank}")))
                if not self._store.check([f"{meeting.key}/outcome"]):
                    yield rank, meeting

    def _leave(self, verdict: Verdict) -> GroupStartupError:
        with contextlib.suppress(RuntimeError):
            self._store.add(f"told/{verdict.id}/{self._rank}", 1)
            if self._rank == 0:  # it usually holds the store, which the others need to read the verdict
                self._expect_answer("the verdict", SETTLE_S)
                self._wait_for([f"told/{verdict.id}/{rank}" for rank in verdict.waiting], SETTLE_S)
        return GroupStartupError(verdict.message, verdict.missing)

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        try:
            self._store.wait(keys, timedelta(seconds=seconds))
        except RuntimeError:
            # A timeout and a broken connection look alike here; `check` raises only for the latter.
            return bool(self._store.check(keys))
        return True

    def _expect_answer(self, label: str, seconds: float) -> None:
        message = (
            f"the store stopped answering rank {self._rank} at {label}: its process is frozen or cut off"
        )
        self._watchdog.expect(seconds, GroupStartupError(message))

    @contextlib.contextmanager
    def _using_store(self, label: str, timeout_s: float | None = None) -> Iterator[None]:
        self._expect_answer(label, timeout_s or self._timeout_s)
        try:
            yield
        except DistError as error:
            raise StoreLostError(
                f"rank {self._rank} lost the store at {label}: the process that holds it, usually rank 0, "
                f"has gone ({str(error).splitlines()[0]})"
            ) from error
