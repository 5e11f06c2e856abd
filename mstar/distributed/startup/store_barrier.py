"""A store barrier before each blocking call, so that a hang becomes an error that names the missing rank."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta

from torch.distributed import DistError, Store

from mstar.distributed.errors import GroupStartupError
from mstar.distributed.startup.diagnosis import Barrier, BarrierFailure, diagnose_mismatch, diagnose_timeout
from mstar.distributed.startup.watchdog import Watchdog
from mstar.mesh import name_ranks

# How long ranks that fail together wait for each other to report the failure, and to read its cause.
SETTLE_S = 1.0
# Diagnosis begins this long before the timeout, so that the error is raised within the timeout.
DIAGNOSIS_S = 0.25
# How much longer diagnosis waits for ranks that the missing rank may be blocking inside torch.
STRAGGLER_S = 3.0
ALL_PRESENT = b"present"

# Compares the settings of the given ranks.
Compare = Callable[[Sequence[int]], BarrierFailure | None]


class StoreLostError(GroupStartupError):
    """The connection to the store broke."""


def name_holder(holder: int | None) -> str:
    return "the process that holds it" if holder is None else f"rank {holder}, which holds it,"


class StoreBarrier:
    """One rank's client for all barriers on one store. `holder` is the rank whose process runs the store.

    A rank records which barrier it is at, and waits for that barrier's outcome. The last to arrive writes
    "present". The first to time out works out who is missing, and writes that `BarrierFailure` as the outcome
    of every barrier that the same ranks block.

        at/RANK        the `Barrier` that RANK waits at, or whose joint call it is inside
        KEY/arrived    how many ranks have reached the barrier KEY
        KEY/outcome    "present" or a `BarrierFailure`, written once
        inquiry/N      the result of the N-th diagnosis
        told/ID/RANK   set once RANK has read the failure ID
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
        self._wait_s = timeout_s - min(DIAGNOSIS_S, timeout_s / 10)
        self._watchdog = watchdog
        self._holder, self._holders = holder, [] if holder is None else [holder]
        self._label = "the rendezvous"  # names the current step, for an error about the store

    def next_key(self, topic: str) -> str:
        """A new key for this rank's next barrier on `topic`, numbered by a counter in the store.

        If that barrier has already failed without this rank and the others are retrying, it is skipped, or
        this rank would stay one attempt behind for ever. If they are not, the rank gets the failed barrier's
        key, and so raises the error that they raised.
        """
        with self._using_store():
            while True:
                attempt = self._store.add(f"turns/{topic}/{self._rank}", 1)
                if not self._store.check([f"{topic}-{attempt}/outcome"]):
                    break
                self._set_store_deadline(SETTLE_S)
                if not self._wait_for([f"{topic}-{attempt + 1}/arrived"], min(SETTLE_S, self._wait_s)):
                    break
        return f"{topic}-{attempt}"

    def claim(self, key: str) -> bool:
        """Take `key`. Returns True to the first caller among all ranks."""
        with self._using_store():
            return self._store.add(key, 1) == 1

    def set(self, key: str, text: str) -> None:
        """Store `text` for other ranks to `get` after the next barrier."""
        with self._using_store():
            self._store.set(key, text)

    def get(self, key: str) -> str:
        with self._using_store():
            return self._store.get(key).decode()

    def wait(self, key: str, label: str, members: Sequence[int] | None = None) -> None:
        """Wait until all `members`, by default all ranks, have reached the barrier `key`."""
        self._arrive_and_wait(Barrier(key, label, None if members is None else list(members)), self._wait_s)

    def wait_and_compare(self, key: str, label: str, settings: Mapping[str, str], number: int = 0) -> int:
        """Wait for all ranks, and raise if their `settings` differ. Returns the largest `number`."""

        def compare(ranks: Sequence[int]) -> BarrierFailure | None:
            values = self._store.multi_get([f"{key}/facts/{rank}" for rank in ranks])
            reported, numbers = zip(*map(json.loads, values), strict=True)
            if len(ranks) >= len(members):
                self._store.set(f"{key}/agreed", json.dumps([ranks[0], reported[0], max(numbers)]))
            return diagnose_mismatch(dict(zip(ranks, reported, strict=True)))

        self._label = label
        with self._using_store():
            self._store.set(f"{key}/facts/{self._rank}", json.dumps([settings, number]))
            # Use the first rank's world size, or a rank with a larger one keeps all waiting for the timeout.
            members = self._world[: int(self._store.compare_set(f"{key}/size", "", str(len(self._world))))]
        self._arrive_and_wait(Barrier(key, label, None), self._wait_s, compare, members)
        first, agreed, largest = json.loads(self.get(f"{key}/agreed"))
        # Ranks with a smaller world size may have passed the barrier without this one.
        if failure := diagnose_mismatch({first: agreed, self._rank: settings}):
            raise GroupStartupError(failure.message)
        self._clear_location()
        return int(largest)

    @contextlib.contextmanager
    def joint_call(self, key: str, label: str, members: Sequence[int] | None = None) -> Iterator[None]:
        """Wait at the barrier, then `guard` a blocking call that all `members` make, such as `new_group`."""
        self.wait(key, label, members)
        with self.guard(key, label, members):
            yield

    @contextlib.contextmanager
    def guard(self, key: str, label: str, members: Sequence[int] | None = None) -> Iterator[None]:
        """Run a blocking call under the watchdog.

        If it raises, wait at a second barrier: a member that never gets there is the cause, and is named.
        """
        began = time.monotonic()
        stuck = f"{label} did not finish within {self._timeout_s:g} s on rank {self._rank}"
        self._watchdog.set_deadline(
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
            message = f"{label} failed on rank {self._rank}: {error}"
            after_error = Barrier(f"{key}/failed", label, None if members is None else list(members), message)
            left = max(0.0, began + self._timeout_s - time.monotonic())
            self._arrive_and_wait(after_error, left + SETTLE_S / 2)
            raise self._acknowledge(
                BarrierFailure(message, [], list(members or self._world), after_error.key)
            ) from error
        self._clear_location()

    @contextlib.contextmanager
    def local_call(self, label: str) -> Iterator[None]:
        """Run a call that waits for no rank, but does use the store."""
        self._label = label
        try:
            with self._using_store():
                yield
        except GroupStartupError:
            raise
        except RuntimeError as error:
            raise GroupStartupError(f"{label} failed on rank {self._rank}: {error}") from error

    def _arrive_and_wait(
        self, barrier: Barrier, timeout_s: float, compare: Compare | None = None, quorum: Sequence[int] = ()
    ) -> None:
        members = quorum or barrier.members or self._world
        self._label = barrier.label
        with self._using_store(timeout_s):
            self._store.set(f"at/{self._rank}", json.dumps(barrier))
            is_last = self._store.add(f"{barrier.key}/arrived", 1) >= len(members)
            # If world sizes differ, the count may include ranks that are not among these members.
            if is_last and (not compare or self._store.check([f"{barrier.key}/facts/{r}" for r in members])):
                outcome = self._set_outcome(barrier.key, compare(members) if compare else None)
            else:
                if not self._wait_for([f"{barrier.key}/outcome"], timeout_s):
                    self._resolve_timeout(barrier, compare)
                outcome = self._store.get(f"{barrier.key}/outcome")
            if outcome != ALL_PRESENT:
                raise self._acknowledge(BarrierFailure(*json.loads(outcome)))

    def _set_outcome(self, key: str, failure: BarrierFailure | None) -> bytes:
        """Write a barrier's outcome unless it has one. Returns the outcome that it then has."""
        outcome = json.dumps(failure) if failure else ALL_PRESENT.decode()
        return self._store.compare_set(f"{key}/outcome", "", outcome)

    def _resolve_timeout(self, barrier: Barrier, compare: Compare | None) -> None:
        """After a timeout, find out why, and write the outcome of `barrier`.

        Diagnoses are numbered and run one at a time: each result is written to all its barriers before the
        next begins. So ranks that time out together raise the same error, and a rank that has just left with
        that error is not reported as missing.
        """
        while True:
            self._set_store_deadline(3 * SETTLE_S)
            number = self._store.add("inquiries", 0)
            key = f"inquiry/{number}"
            if self._store.check([f"{barrier.key}/outcome"]):
                return
            # The first rank to claim it runs the diagnosis. The others take over only if that one is stuck.
            if self._store.add(f"{key}/claims", 1) == 1 or not self._wait_for([key], 2 * SETTLE_S):
                self._store.compare_set(key, "", json.dumps(self._diagnose(barrier, compare)))
            failure, blocked = json.loads(self._store.get(key))
            for other in blocked:
                self._set_outcome(other, failure and BarrierFailure(*failure))
            self._store.compare_set("inquiries", str(number), str(number + 1))

    def _diagnose(self, barrier: Barrier, compare: Compare | None) -> tuple[BarrierFailure | None, list[str]]:
        """Why `barrier` has not passed, if it has not, and the keys of all barriers with that outcome."""
        deadline = time.monotonic() + STRAGGLER_S
        while True:
            waiting, inside = self._locate_ranks()
            if self._rank not in waiting:
                return None, []
            present = [rank for rank, at in waiting.items() if at.key == barrier.key]
            failure = compare(present) if compare else None
            if not failure and len(present) == len(barrier.members or self._world):
                return None, [barrier.key]  # the last member has just arrived
            failure = failure or diagnose_timeout(self._rank, waiting, self._world, self._timeout_s)
            # Of several ranks inside one call, one may be blocking the rest. Let those time out and report.
            calls = {inside[rank].key: inside[rank].label for rank in failure.missing if rank in inside}
            suspects = {key: [rank for rank, at in inside.items() if at.key == key] for key in calls}
            unresolved = [
                f"{name_ranks(ranks)} are still inside {calls[key]}"
                for key, ranks in suspects.items()
                if len(ranks) > 1
            ]
            if not unresolved or time.monotonic() > deadline:
                missing = sorted(set(failure.missing).union(*suspects.values()))
                failure = failure._replace(message="; ".join([failure.message, *unresolved]), missing=missing)
                return failure, sorted({waiting[rank].key for rank in failure.waiting})
            time.sleep(0.1)

    def _locate_ranks(self) -> tuple[dict[int, Barrier], dict[int, Barrier]]:
        """By rank: the barrier that it waits at, and the barrier whose joint call it is inside."""
        waiting: dict[int, Barrier] = {}
        inside: dict[int, Barrier] = {}
        for rank in self._world:
            self._set_store_deadline(SETTLE_S)
            if self._store.check([f"at/{rank}"]) and (record := json.loads(self._store.get(f"at/{rank}"))):
                barrier = Barrier(*record)
                if not self._store.check([f"{barrier.key}/outcome"]):
                    waiting[rank] = barrier
                elif self._store.get(f"{barrier.key}/outcome") == ALL_PRESENT:
                    inside[rank] = barrier
        return waiting, inside

    def _clear_location(self) -> None:
        with contextlib.suppress(DistError):  # after the last call, the holder may already have gone
            self._store.set(f"at/{self._rank}", "null")

    def _acknowledge(self, failure: BarrierFailure) -> GroupStartupError:
        """Confirm that this rank has read the failure. Returns the error to raise."""
        told = f"told/{failure.id}"
        with contextlib.suppress(RuntimeError):
            self._store.add(f"{told}/{self._rank}", 1)
            if self._rank == 0:  # it usually holds the store, which the others need to read the failure
                self._set_store_deadline(SETTLE_S)
                self._wait_for([f"{told}/{rank}" for rank in failure.waiting], SETTLE_S)
        return GroupStartupError(failure.message, failure.missing)

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        try:
            self._store.wait(keys, timedelta(seconds=max(seconds, 0.001)))  # to torch, 0 ms is for ever
        except RuntimeError:
            # A timeout and a broken connection look alike here; `check` raises only for the latter.
            return bool(self._store.check(keys))
        return True

    def _set_store_deadline(self, seconds: float) -> None:
        """Have the watchdog blame the store if the next store calls take longer than `seconds`."""
        message = (
            f"the store stopped answering rank {self._rank} at {self._label}: "
            f"{name_holder(self._holder)} is frozen or cut off"
        )
        self._watchdog.set_deadline(seconds, GroupStartupError(message, self._holders))

    @contextlib.contextmanager
    def _using_store(self, timeout_s: float | None = None) -> Iterator[None]:
        self._set_store_deadline(timeout_s or self._wait_s)
        try:
            yield
        except DistError as error:
            raise StoreLostError(
                f"rank {self._rank} lost the store at {self._label}: {name_holder(self._holder)} has gone "
                f"({str(error).splitlines()[0]})",
                self._holders,
            ) from error
