"""`Run`: checking the rows with a server, and then keeping it busy with a few of them at a time.

A row's job has a key made of the data set's name, the row's id and its digest. So a run that follows a
killed one finds the same jobs, and needs no journal of its own.
"""

import functools
import hashlib
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mstar.batch.data_set import DataSet
from mstar.batch.rows import Row
from mstar.batch.tables import DECIMAL_COMMAS, with_decimal_points
from mstar.client import MStarClient, MStarError, TimedOut
from mstar.client.videos import Job

CHECKED_AT_ONCE = 4
POLL_S = 0.1, 1.0  # the least and the most
LEAST_AHEAD = 4
STALL_S = 6 * 3600  # others' work may come first for long
MARK = "mstar_batch"  # in a job's metadata
ROWS_OWN = (400, 404, 413, 422)  # the statuses of a refusal that the other rows need not meet
NO_ROOM = ("queue_full", "store_full")
STRANDED = "the job waits for a server that can run it"  # a notice, after a change of the deployment


class Left(NamedTuple):
    job: Job
    digest: str  # of its row
    id: str


class Run:
    def __init__(self, client: MStarClient, data_set: DataSet, priority: int, ahead: int | None) -> None:
        """`ahead` is how many jobs the server has at once: by default two for each replica."""
        self._client, self._data_set, self._priority = client, data_set, priority
        self._ahead = ahead or max(LEAST_AHEAD, 2 * len(client.status()["instances"]))
        self._number_types = {
            name: each["type"]
            for schema in client.schema().values()
            for name, field in schema["fields"].items()
            for each in field.get("anyOf", [field])
            if each.get("type") in DECIMAL_COMMAS
        }
        self.jobs: dict[str, tuple[Row, Job]] = {}  # under way, by id
        self.waiting_for = ""

    def jobs_left(self) -> list[Left]:
        """Find the jobs that a killed run has left."""
        marks = ((job, job["metadata"].get(MARK, "").split(" ", 2)) for job in self._client.list_videos())
        return [Left(job, *mark[1:]) for job, mark in marks if mark[0] == self._data_set.name]

    def drop_stale(
        self, left: Sequence[Left], rows: Sequence[Row], pending: Sequence[Row], *, is_only_server: bool
    ) -> None:
        """Delete those that no row wants, but for work that another table's row may be owed."""
        for job, digest, name in left:
            has_begun = job["status"] != "queued" or job["progress"]
            is_spare = not has_begun or any(row.id == name for row in rows)
            is_wanted = any((row.digest, row.id) == (digest, name) for row in pending)
            is_stranded = is_only_server and job.get("notice", "").startswith(STRANDED)
            if is_stranded or (is_spare and not is_wanted):
                self._client.delete_video(job["id"])

    def check(self, rows: Sequence[Row], inputs: set[str], *, afresh: bool) -> Iterator[Row]:
        """Yield each row once it has its `suffix` or its `fault`. No result may replace one of `inputs`.

        Rows that an earlier run has checked are not sent again, since the GPUs idle meanwhile.
        """
        notes = self._data_set.own_folder / "checked"
        with notes.open("w+" if afresh else "a+") as file, ThreadPoolExecutor(CHECKED_AT_ONCE) as pool:
            file.seek(0)
            passed = dict(re.findall(r"(\w+) (\w+)\n", file.read()))
            for row in rows:
                row.suffix = passed.get(row.digest, "")
            for start in range(0, len(rows), 4 * CHECKED_AT_ONCE):
                for row in pool.map(self._check, rows[start : start + 4 * CHECKED_AT_ONCE]):
                    if not row.fault and row.digest not in passed:
                        print(row.digest, row.suffix, file=file, flush=True)
                    row.fault = row.fault or self._why_taken(row, inputs)
                    yield row

    def make(self, rows: Sequence[Row]) -> Iterator[Row | None]:
        """Yield each row as it ends, with any `fault`, and None after each look at the jobs."""
        waiting, seen = deque(rows), None
        changed_at = ended_at = time.monotonic()
        while waiting or self.jobs:
            yield from self._submit(waiting)
            before = len(self.jobs)
            yield from self._collect()
            yield None
            if seen != (
                seen := [len(waiting), *((job["id"], job["progress"]) for _, job in self.jobs.values())]
            ):
                changed_at = time.monotonic()
            if time.monotonic() - changed_at > STALL_S:
                raise TimedOut(
                    f"waited {STALL_S} s for any row to get further; {self.waiting_for or 'all are queued'}"
                )
            if len(self.jobs) < before:
                ended_at = time.monotonic()
            else:
                time.sleep(min(max(POLL_S[0], (time.monotonic() - ended_at) / 100), POLL_S[1]))

    def _why_taken(self, row: Row, inputs: set[str]) -> str:
        is_input = os.path.realpath(target := self._data_set.folder / row.file) in inputs
        why = f"its result would replace the input {target}" if is_input else self._data_set.why_taken(row)
        return why and f"{why}; delete that file, or use another id or folder"

    def _check(self, row: Row) -> Row:
        if not (row.fault or row.suffix):
            try:
                checked = self._client.check_video(**self._request_of(row))
                row.suffix = sys.intern(checked.get("output_format", "mp4"))
            except (MStarError, OSError, TypeError, ValueError) as error:
                row.fault = _fault_of(error)
        return row

    def _submit(self, waiting: deque[Row]) -> Iterator[Row]:
        self.waiting_for = ""
        while waiting and len(self.jobs) < self._ahead:
            key = hashlib.sha256(self._mark_of(row := waiting[0]).encode()).hexdigest()
            try:
                row.check_inputs()
                job = self._client.create_video(
                    idempotency_key=key, wait_for_room=False, **self._request_of(row)
                )
                self.jobs[job["id"]] = row, job
            except (MStarError, OSError, ValueError) as error:
                if isinstance(error, MStarError) and error.code in NO_ROOM:
                    self.waiting_for = error.message
                    return
                row.fault = _fault_of(error)
                yield row
            waiting.popleft()

    def _collect(self) -> Iterator[Row]:
        for job_id, (row, _) in list(self.jobs.items()):
            try:
                self.jobs[job_id] = row, (job := self._client.get_video(job_id))
                if job["status"] == "completed":
                    row.suffix = sys.intern(job.get("output_format", row.suffix))
                    self._data_set.add(row, job, functools.partial(self._client.download_video, job_id))
                elif job["status"] == "failed":
                    row.fault = job["error"]["message"]
                else:
                    self.waiting_for = (
                        self.waiting_for or (job["status"] == "queued" and job.get("notice")) or ""
                    )
                    continue
            except MStarError as error:
                if error.code != "video_not_found":
                    raise
                row.fault = error.message
            # A failed job goes too, or its key would keep the next run from trying again.
            self._client.delete_video(job_id)
            del self.jobs[job_id]
            yield row

    def _mark_of(self, row: Row) -> str:
        return f"{self._data_set.name} {row.digest} {row.id}"

    def _request_of(self, row: Row) -> dict[str, Any]:
        fields = with_decimal_points(row.fields, self._number_types)
        return {"prompt": "", "priority": self._priority, **fields, "metadata": {MARK: self._mark_of(row)}}


def _fault_of(error: Exception) -> str:
    """Return the cause if it is the row's own, and otherwise raise it."""
    if not isinstance(error, MStarError):
        return str(error)
    if error.status not in ROWS_OWN:
        raise error
    if error.code == "unknown_parameter":
        return f"{error.message} (call a column of your own metadata[{error.param}])"
    return error.message
