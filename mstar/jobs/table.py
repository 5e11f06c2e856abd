"""The queries on the table of jobs. Each method blocks, and makes at most one transaction."""

import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import structs

from mstar.config import Results
from mstar.jobs.database import Database
from mstar.jobs.records import (
    FETCHED_KEPT_S,
    FETCHED_SAFE_S,
    Claim,
    DatabaseAway,
    Failure,
    JobRecord,
    JobStatus,
    Kind,
    NewJob,
    NoRoom,
    Report,
    Room,
)
from mstar.jobs.schema import (
    TURN,
    is_claimed,
    is_fetched,
    is_finished,
    is_unclaimed,
    is_unfinished,
    jobs,
    store,
)

BATCH = 500
# A server of release 0.1 that is still running has no such node, so it leaves these jobs alone. It would
# heed neither their weights nor the settings that it does not know.
BEYOND_FORMAT_1 = "format 2"
HAS_STATUS: dict[JobStatus, sa.ColumnElement[bool]] = {
    "queued": is_unfinished & ~jobs.c.has_started,
    "in_progress": is_unfinished & jobs.c.has_started,
    "completed": is_finished & jobs.c.failure.is_(None),
    "failed": is_finished & jobs.c.failure.is_not(None),
}


class QueueView(NamedTuple):
    claimed: list[JobRecord]  # by any server, whether or not their leases have run out
    heads: list[JobRecord]  # the next unclaimed job of each kind, by `identity` and `optional_nodes`
    is_full: bool  # of results that nobody has fetched


class JobTable:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._now = database.now
        self._is_abandoned = jobs.c.leased_until < database.now
        self._columns = (*jobs.c, self._is_abandoned.label("is_abandoned"))
        self._select = sa.select(*self._columns)

    def pair_with_folder(self, prepare: Callable[[str, bool], None]) -> None:
        """`prepare` gets the store's id, and whether some server has made its folder before."""
        with self._database.writing() as connection:
            row = connection.execute(sa.select(store)).one()
            prepare(row.id, row.has_folder)
            if not row.has_folder:
                connection.execute(store.update().values(has_folder=True))

    def insert(self, job_id: str, job: NewJob, owner: str, room: Room) -> JobRecord | NoRoom:
        """The job that has its idempotency key, if one has."""
        insertion = jobs.insert().values(
            id=job_id,
            model=job.model,
            identity=_encode_identity(job.identity),
            optional_nodes=json.dumps([*sorted(job.optional_nodes), BEYOND_FORMAT_1]),
            details=json.dumps(job.details),
            created_at=self._now,
            idempotency_key=job.key and job.key.digest,
            request_digest=job.key and job.key.request_digest,
            priority=job.priority,
        )
        with self._database.writing() as connection:
            if job.key and (first := self._find(connection, jobs.c.idempotency_key == job.key.digest)):
                return first
            if _is_full(connection, room.result_bytes):
                return NoRoom.IN_STORE
            counts = self._count_waiting(connection, job.model, jobs.c.owner == owner)
            if sum(count for kind, count in counts.items() if kind not in room.unservable) >= room.jobs:
                return NoRoom.IN_QUEUE
            row = connection.execute(insertion.returning(*self._columns)).one()
            if time.monotonic() > job.deadline:
                raise DatabaseAway("it was too slow to store a job")
        return _record(row)

    def get(self, job_id: str) -> JobRecord | None:
        with self._database.reading() as connection:
            return self._find(connection, jobs.c.id == job_id)

    def get_by_key(self, key_digest: str) -> JobRecord | None:
        with self._database.reading() as connection:
            return self._find(connection, jobs.c.idempotency_key == key_digest)

    def get_many(self, job_ids: Collection[str]) -> dict[str, JobRecord]:
        with self._database.reading() as connection:
            rows = connection.execute(self._select.where(jobs.c.id.in_(job_ids)))
            return {row.id: _record(row) for row in rows}

    def page(
        self, after: str | None, count: int, *, newest_first: bool, status: JobStatus | None = None
    ) -> list[JobRecord] | None:
        """None if there is no job `after`."""
        query = self._select.order_by(jobs.c.number.desc() if newest_first else jobs.c.number).limit(count)
        query = query.where(HAS_STATUS[status]) if status else query
        with self._database.reading() as connection:
            if after:
                if (last := connection.scalar(sa.select(jobs.c.number).where(jobs.c.id == after))) is None:
                    return None
                query = query.where(jobs.c.number < last if newest_first else jobs.c.number > last)
            return list(map(_record, connection.execute(query)))

    def delete(self, job_id: str) -> list[Claim]:
        with self._database.writing() as connection:
            return _delete(connection, jobs.c.id == job_id)

    def look(self, model: str, max_bytes: int, except_for: Collection[int] = ()) -> QueueView:
        """Return the queue's heads, leaving out `except_for`, at a cost that no backlog raises."""
        with self._database.reading() as connection:
            claimed = connection.execute(self._select.where(is_claimed, jobs.c.model == model)).all()
            heads = list(self._heads(connection, model, except_for))
            return QueueView(list(map(_record, claimed)), heads, _is_full(connection, max_bytes))

    def count_waiting(self, model: str) -> Counter[Kind]:
        """Count the waiting jobs of each kind, at a cost that grows with the count."""
        with self._database.reading() as connection:
            return self._count_waiting(connection, model, sa.false())

    def claim(self, job: JobRecord, owner: str, lease_s: float) -> tuple[JobRecord, float] | None:
        """The job and its age in seconds, or None if it has been claimed or renewed since it was read."""
        is_free = is_unfinished & (jobs.c.owner.is_(None) | self._is_abandoned)
        update = jobs.update().values(
            owner=owner,
            leased_until=self._now + lease_s,
            attempt=jobs.c.attempt + 1,
            fruitless_attempts=jobs.c.fruitless_attempts + 1,  # now, since a server that dies cannot
            restarts=jobs.c.restarts + sa.cast(jobs.c.has_started, sa.Integer),
        )
        update = update.where(jobs.c.id == job.id, jobs.c.attempt == job.attempt, is_free)
        with self._database.writing() as connection:
            row = connection.execute(update.returning(*self._columns)).first()
        return (_record(row), row.leased_until - lease_s - row.created_at) if row else None

    def renew(self, reports: Mapping[Claim, Report], lease_s: float) -> None:
        with self._database.writing() as connection:
            for claim, report in reports.items():
                connection.execute(_update(claim, report).values(leased_until=self._now + lease_s))

    def hand_back(self, claim: Claim, report: Report, *, is_blameless: bool) -> None:
        """A drain says nothing against a job, but a server that fails may have done so because of it."""
        with self._database.writing() as connection:
            connection.execute(_update(claim, report))
            free = {"owner": None, "leased_until": None}
            count = {"fruitless_attempts": jobs.c.fruitless_attempts - int(is_blameless)}
            connection.execute(jobs.update().where(_is_held(claim)).values(free | count))

    def finish(
        self, claim: Claim, report: Report, outcome: int | Failure, max_bytes: int, details: dict[str, Any]
    ) -> list[Claim]:
        """`outcome` is the result's size. Returns the results whose files are to be deleted.

        Those are fetched ones, if the size limit is passed, or this one if the claim is void.
        """
        ending: dict[str, Any] = {"finished_at": self._now, "owner": None, "leased_until": None}
        ending["details"] = json.dumps(details)
        if isinstance(outcome, Failure):
            ending["failure"] = json.dumps(structs.asdict(outcome))
        else:
            ending["result_bytes"] = outcome
        with self._database.writing() as connection:
            if not connection.execute(_update(claim, report).values(ending)).rowcount:
                # Either the claim is void, or an earlier try was committed and its answer lost.
                is_done = sa.and_(jobs.c.id == claim.id, jobs.c.attempt == claim.attempt, is_finished)
                return [] if connection.scalar(sa.select(jobs.c.id).where(is_done)) else [claim]
            _count_bytes(connection, ending.get("result_bytes", 0))
            return self._make_room(connection, max_bytes)

    def mark_fetched(self, job_id: str) -> JobRecord | None:
        update = jobs.update().where(jobs.c.id == job_id, is_finished, ~is_fetched)
        with self._database.writing() as connection:
            connection.execute(update.values(fetched_at=self._now))
            return self._find(connection, jobs.c.id == job_id)

    def expire(self, limits: Results) -> list[Claim]:
        """Delete some of what is past the limits, as `JobRecord.expires_at` says. Call it until none is."""
        with self._database.writing() as connection:
            now = connection.execute(sa.select(self._now)).scalar_one()
            if limits.max_age_s is None:
                is_old = is_fetched & (jobs.c.fetched_at < now - FETCHED_KEPT_S)
            else:
                is_old = is_finished & (jobs.c.finished_at < now - limits.max_age_s)
            old = sa.select(jobs.c.number).where(is_old).limit(BATCH)
            return _delete(connection, jobs.c.number.in_(old)) or self._make_room(
                connection, limits.max_bytes
            )

    def _find(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> JobRecord | None:
        row = connection.execute(self._select.where(which)).first()
        return _record(row) if row else None

    def _heads(
        self, connection: sa.Connection, model: str, except_for: Collection[int]
    ) -> Iterator[JobRecord]:
        """Each query leaps to the next kind in the index, so none passes over the jobs of a kind."""
        query = self._select.where(is_unclaimed, jobs.c.model == model)
        if except_for:  # as literals, since a database takes only so many parameters
            query = query.where(jobs.c.number.not_in(sa.bindparam("n", [*except_for], literal_execute=True)))
        query = query.order_by(jobs.c.identity, jobs.c.optional_nodes, *TURN).limit(1)
        row = connection.execute(query).first()
        while row:
            yield _record(row)
            # Not one comparison of row values, for which SQLite seeks to the kind and then reads through it.
            with_other_nodes = query.where(
                jobs.c.identity == row.identity, jobs.c.optional_nodes > row.optional_nodes
            )
            row = (
                connection.execute(with_other_nodes).first()
                or connection.execute(query.where(jobs.c.identity > row.identity)).first()
            )

    def _count_waiting(
        self, connection: sa.Connection, model: str, also: sa.ColumnElement[bool]
    ) -> Counter[Kind]:
        kind = jobs.c.identity, jobs.c.optional_nodes
        query = sa.select(*kind, sa.func.count()).where(jobs.c.model == model).group_by(*kind)
        counts: Counter[Kind] = Counter()
        for which in is_unclaimed, is_claimed & (self._is_abandoned | also):
            for identity, nodes, count in connection.execute(query.where(which)):
                counts[Kind(frozenset(json.loads(identity or "{}").items()), _decode_nodes(nodes))] += count
        return counts

    def _make_room(self, connection: sa.Connection, max_bytes: int) -> list[Claim]:
        """Only fetched results go, in the order of their fetching."""
        if (excess := _excess(connection, max_bytes)) <= 0:
            return []
        may_go = is_fetched & (jobs.c.fetched_at < self._now - FETCHED_SAFE_S) & (jobs.c.result_bytes > 0)
        results = sa.select(jobs.c.number, jobs.c.result_bytes).where(may_go).order_by(jobs.c.fetched_at)
        numbers = []
        for number, size in connection.execute(results.limit(BATCH)).all():
            if excess > 0:
                numbers.append(number)
                excess -= size
        return _delete(connection, jobs.c.number.in_(numbers))


def _decode_nodes(stored: str) -> frozenset[str]:
    return frozenset(json.loads(stored)) - {BEYOND_FORMAT_1}


def _encode_identity(identity: Mapping[str, str]) -> str:
    return json.dumps(identity, sort_keys=True) if identity else ""


def _is_held(claim: Claim) -> sa.ColumnElement[bool]:
    """A lease that has run out still counts, as long as nobody else has claimed the job."""
    return sa.and_(jobs.c.id == claim.id, jobs.c.attempt == claim.attempt, is_claimed)


def _update(claim: Claim, report: Report) -> sa.Update:
    """Reports may arrive in any order, and a resumed attempt may begin below the last one's progress."""
    is_further = jobs.c.progress < report.progress
    values = {
        "has_started": True if report.has_started else jobs.c.has_started,
        "progress": sa.case((is_further, report.progress), else_=jobs.c.progress),
        "fruitless_attempts": sa.case((is_further, 1), else_=jobs.c.fruitless_attempts),
        "restarts": sa.case((jobs.c.restarts < report.restarts, report.restarts), else_=jobs.c.restarts),
    }
    return jobs.update().where(_is_held(claim)).values(values)


def _delete(connection: sa.Connection, which: sa.ColumnElement[bool]) -> list[Claim]:
    deletion = jobs.delete().where(which).returning(jobs.c.id, jobs.c.attempt, jobs.c.result_bytes)
    rows = connection.execute(deletion).all()
    _count_bytes(connection, -sum(row.result_bytes for row in rows))
    return [Claim(row.id, row.attempt) for row in rows]


def _count_bytes(connection: sa.Connection, change: int) -> None:
    if change:
        connection.execute(store.update().values(result_bytes=store.c.result_bytes + change))


def _excess(connection: sa.Connection, max_bytes: int) -> int:
    total: int = connection.execute(sa.select(store.c.result_bytes)).scalar_one()
    return total - max_bytes


def _is_full(connection: sa.Connection, max_bytes: int) -> bool:
    """Whether it would have no room even without the fetched results."""
    if (excess := _excess(connection, max_bytes)) < 0:
        return False
    return excess >= (connection.scalar(sa.select(sa.func.sum(jobs.c.result_bytes)).where(is_fetched)) or 0)


def _record(row: sa.Row[Any]) -> JobRecord:
    return JobRecord(
        number=row.number,
        id=row.id,
        model=row.model,
        identity=json.loads(row.identity or "{}"),
        optional_nodes=_decode_nodes(row.optional_nodes),
        details=json.loads(row.details),
        request_digest=row.request_digest,
        attempt=row.attempt,
        fruitless_attempts=row.fruitless_attempts,
        owner=row.owner,
        is_abandoned=bool(row.is_abandoned),
        report=Report(row.has_started, row.progress, row.restarts),
        created_at=row.created_at,
        finished_at=row.finished_at,
        fetched_at=row.fetched_at,
        result_bytes=row.result_bytes,
        failure=row.failure and Failure(**json.loads(row.failure)),
        priority=row.priority,
    )
