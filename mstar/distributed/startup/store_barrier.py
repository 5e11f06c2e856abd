"""Ranks check in through the store before each blocking call, so that a hang has a name."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta

from torch.distributed import DistError, Store

from mstar.distributed.errors import GroupStartupError
from mstar.distributed.startup.diagnosis import Meeting, Verdict, absence, disagreement
from mstar.distributed.startup.watchdog import Watchdog
from mstar.mesh import name_ranks

# How long ranks that fail together get to say so, and to read why.
SETTLE_S = 1.0
# The inquiry begins this much before the timeout, so that its verdict comes within it.
INQUIRY_S = 0.25
# How much longer it waits for ranks that a culprit may be holding up inside torch.
STRAGGLER_S = 3.0
ALL_PRESENT = b"present"

Compare = Callable[[Sequence[int]], Verdict | None]


class StoreLostError(GroupStartupError):
    """The connection to the store broke."""


def name_holder(holder: int | None) -> str:
    return "the process that holds it" if holder is None else f"rank {holder}, which holds it,"


class RollCall:
    """One rank's part in the check-ins on one store, which lives in the process of the rank `holder`.

    A rank records where it is under `at/RANK` and waits for the meeting's outcome. The last to arrive
    writes "present". The first to time out works out who is missing, and writes that verdict to every
    meeting that is held up by the same ranks.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        timeout_s: float,
        watchdog: Watchdog,
        holder: int | None = None,
    ) -> None:
        self._store = store
        self._rank = rank
        self._world = range(world_size)
        self._timeout_s = timeout_s
        self._patience_s = timeout_s - min(INQUIRY_S, timeout_s / 10)
        self._watchdog = watchdog
        self._holder, self._holders = holder, [] if holder is None else [holder]
        self._label = "the rendezvous"  # where this rank is, should the store fail

    def next_key(self, topic: str) -> str:
        """The key of this rank's next meeting on `topic`. Its count lasts as long as the store.

        A meeting that has ended without this rank is skipped if the others are trying again, or this rank
        would stay one behind for good. If they are not, it goes there and hears the verdict.
        """
        with self._using_store():
            while True:
                turn = self._store.add(f"turns/{topic}/{self._rank}", 1)
                if not self._store.check([f"{topic}-{turn}/outcome"]):
                    break
                self._expect_answer(SETTLE_S)
                if not self._wait_for([f"{topic}-{turn + 1}/arrived"], min(SETTLE_S, self._patience_s)):
                    break
        return f"{topic}-{turn}"

    def is_first(self, key: str) -> bool:
        with self._using_store():
            return self._store.add(key, 1) == 1

    def post(self, key: str, text: str) -> None:
        """Leave `text` for others to `read` after the next meeting."""
        with self._using_store():
            self._store.set(key, text)

    def read(self, key: str) -> str:
        with self._using_store():
            return self._store.get(key).decode()

    def meet(self, key: str, label: str, members: Sequence[int] | None = None) -> None:
        """Wait until all `members`, by default all ranks, have come to the meeting `key`."""
        self._attend(Meeting(key, label, None if members is None else list(members)), self._patience_s)

    def agree(self, key: str, label: str, facts: Mapping[str, str], number: int = 0) -> int:
        """Meet all ranks and compare their facts. Returns the largest of their numbers."""

        def compare(ranks: Sequence[int]) -> Verdict | None:
            values = self._store.multi_get([f"{key}/facts/{rank}" for rank in ranks])
            said, numbers = zip(*map(json.loads, values), strict=True)
            if len(ranks) >= len(members):
                self._store.set(f"{key}/agreed", json.dumps([ranks[0], said[0], max(numbers)]))
            return disagreement(dict(zip(ranks, said, strict=True)))

        self._label = label
        with self._using_store():
            self._store.set(f"{key}/facts/{self._rank}", json.dumps([facts, number]))
            # A rank that takes the world to be larger would otherwise keep all waiting for the timeout.
            members = self._world[: int(self._store.compare_set(f"{key}/size", "", str(len(self._world))))]
        self._attend(Meeting(key, label, None), self._patience_s, compare, members)
        first, agreed, largest = json.loads(self.read(f"{key}/agreed"))
        # Ranks that take the world to be smaller may have agreed without this one.
        if verdict := disagreement({first: agreed, self._rank: facts}):
            raise GroupStartupError(verdict.message)
        self._check_out()
        return int(largest)

    @contextlib.contextmanager
    def together(self, key: str, label: str, members: Sequence[int] | None = None) -> Iterator[None]:
        """Meet, then run a blocking call."""
        self.meet(key, label, members)
        with self.guarding(key, label, members):
            yield

    @contextlib.contextmanager
    def guarding(self, key: str, label: str, members: Sequence[int] | None = None) -> Iterator[None]:
        """Run a blocking call. If it fails, the members that never report back are named."""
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
            raise self._leave(Verdict(failure, [], list(members or self._world), inquest.key)) from error
        self._check_out()

    @contextlib.contextmanager
    def alone(self, label: str) -> Iterator[None]:
        """Run a call that waits for no rank, but does use the store."""
        self._label = label
        try:
            with self._using_store():
                yield
        except GroupStartupError:
            raise
        except RuntimeError as error:
            raise GroupStartupError(f"{label} failed on rank {self._rank}: {error}") from error

    def _attend(
        self, meeting: Meeting, timeout_s: float, compare: Compare | None = None, quorum: Sequence[int] = ()
    ) -> None:
        members = quorum or meeting.members or self._world
        self._label = meeting.label
        with self._using_store(timeout_s):
            self._store.set(f"at/{self._rank}", json.dumps(meeting))
            is_last = self._store.add(f"{meeting.key}/arrived", 1) >= len(members)
            # Ranks that disagree on the world size also count differently.
            if is_last and (not compare or self._store.check([f"{meeting.key}/facts/{r}" for r in members])):
                outcome = self._conclude(meeting.key, compare(members) if compare else None)
            else:
                if not self._wait_for([f"{meeting.key}/outcome"], timeout_s):
                    self._investigate(meeting, compare)
                outcome = self._store.get(f"{meeting.key}/outcome")
            if outcome != ALL_PRESENT:
                raise self._leave(Verdict(*json.loads(outcome)))

    def _conclude(self, key: str, verdict: Verdict | None) -> bytes:
        """Write a meeting's outcome unless there is one. Returns the one that holds."""
        outcome = json.dumps(verdict) if verdict else ALL_PRESENT.decode()
        return self._store.compare_set(f"{key}/outcome", "", outcome)

    def _investigate(self, meeting: Meeting, compare: Compare | None) -> None:
        """Give `meeting` an outcome.

        Inquiries are numbered, and each has one verdict, which is written everywhere before the next
        begins. So ranks that time out at once tell one story, and none takes a rank that has just been
        told for one that is missing.
        """
        while True:
            self._expect_answer(3 * SETTLE_S)
            number = self._store.add("inquiries", 0)
            key = f"inquiry/{number}"
            if self._store.check([f"{meeting.key}/outcome"]):
                return
            # One rank reads where all are, and the others step in only if that one has got stuck.
            if self._store.add(f"{key}/claims", 1) == 1 or not self._wait_for([key], 2 * SETTLE_S):
                self._store.compare_set(key, "", json.dumps(self._judge(meeting, compare)))
            verdict, held_up = json.loads(self._store.get(key))
            for other in held_up:
                self._conclude(other, verdict and Verdict(*verdict))
            self._store.compare_set("inquiries", str(number), str(number + 1))

    def _judge(self, meeting: Meeting, compare: Compare | None) -> tuple[Verdict | None, list[str]]:
        """The verdict on `meeting`, and the keys of the meetings that it holds for."""
        deadline = time.monotonic() + STRAGGLER_S
        while True:
            waiting, inside = self._whereabouts()
            if self._rank not in waiting:
                return None, []
            present = [rank for rank, at in waiting.items() if at.key == meeting.key]
            verdict = compare(present) if compare else None
            if not verdict and len(present) == len(meeting.members or self._world):
                return None, [meeting.key]  # the last has come just now
            verdict = verdict or absence(self._rank, waiting, self._world, self._timeout_s)
            # Of several ranks inside one call, one may hold up the rest, which time out about now.
            calls = {inside[rank].key: inside[rank].label for rank in verdict.missing if rank in inside}
            suspects = {key: [rank for rank, at in inside.items() if at.key == key] for key in calls}
            doubts = [
                f"{name_ranks(ranks)} are still inside {calls[key]}"
                for key, ranks in suspects.items()
                if len(ranks) > 1
            ]
            if not doubts or time.monotonic() > deadline:
                missing = sorted(set(verdict.missing).union(*suspects.values()))
                verdict = verdict._replace(message="; ".join([verdict.message, *doubts]), missing=missing)
                return verdict, sorted({waiting[rank].key for rank in verdict.waiting})
            time.sleep(0.1)

    def _whereabouts(self) -> tuple[dict[int, Meeting], dict[int, Meeting]]:
        """The meetings at which ranks wait, and those whose blocking call they are inside."""
        waiting: dict[int, Meeting] = {}
        inside: dict[int, Meeting] = {}
        for rank in self._world:
            self._expect_answer(SETTLE_S)
            if self._store.check([f"at/{rank}"]) and (record := json.loads(self._store.get(f"at/{rank}"))):
                meeting = Meeting(*record)
                if not self._store.check([f"{meeting.key}/outcome"]):
                    waiting[rank] = meeting
                elif self._store.get(f"{meeting.key}/outcome") == ALL_PRESENT:
                    inside[rank] = meeting
        return waiting, inside

    def _check_out(self) -> None:
        with contextlib.suppress(DistError):  # after the last call, the holder may already have gone
            self._store.set(f"at/{self._rank}", "null")

    def _leave(self, verdict: Verdict) -> GroupStartupError:
        told = f"told/{verdict.id}"
        with contextlib.suppress(RuntimeError):
            self._store.add(f"{told}/{self._rank}", 1)
            if self._rank == 0:  # it usually holds the store, which the others need to read the verdict
                self._expect_answer(SETTLE_S)
                self._wait_for([f"{told}/{rank}" for rank in verdict.waiting], SETTLE_S)
        return GroupStartupError(verdict.message, verdict.missing)

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        try:
            self._store.wait(keys, timedelta(seconds=max(seconds, 0.001)))  # to torch, 0 ms is for ever
        except RuntimeError:
            # A timeout and a broken connection look alike here; `check` raises only for the latter.
            return bool(self._store.check(keys))
        return True

    def _expect_answer(self, seconds: float) -> None:
        message = (
            f"the store stopped answering rank {self._rank} at {self._label}: "
            f"{name_holder(self._holder)} is frozen or cut off"
        )
        self._watchdog.expect(seconds, GroupStartupError(message, self._holders))

    @contextlib.contextmanager
    def _using_store(self, timeout_s: float | None = None) -> Iterator[None]:
        self._expect_answer(timeout_s or self._patience_s)
        try:
            yield
        except DistError as error:
            raise StoreLostError(
                f"rank {self._rank} lost the store at {self._label}: {name_holder(self._holder)} has gone "
                f"({str(error).splitlines()[0]})",
                self._holders,
            ) from error
