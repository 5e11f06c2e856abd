"""The queries on the table of jobs. Each method is one transaction, and blocks."""

import json
import time
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import structs

from mstar.jobs.database import Database
from mstar.jobs.records import Claim, DatabaseAway, Failure, JobRecord, NewJob, Report
from mstar.jobs.schema import is_finished, is_unfinished, jobs, store

BATCH = 500


class QueueView(NamedTuple):
    held: set[Claim]  # by the server that asked
    unclaimed: int
    abandoned: int  # their lease has run out


class JobTable:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._now = database.now
        self._is_abandoned = jobs.c.leased_until < database.now

    def pair_with_folder(self, prepare: Callable[[str, bool], None]) -> None:
        """`prepare` gets the store's id, and whether some server has made its folder before."""
        with self._database.writing() as connection:
            row = connection.execute(sa.select(store)).one()
            prepare(row.id, row.has_folder)
            if not row.has_folder:
                connection.execute(store.update().values(has_folder=True))

    def insert(self, job_id: str, job: NewJob, owner: str, room: int) -> JobRecord | None:
        """None if there are `room` jobs already that wait, or that `owner` runs."""
        waiting = jobs.c.owner.is_(None) | (jobs.c.owner == owner) | self._is_abandoned
        count = sa.select(sa.func.count()).where(is_unfinished, jobs.c.model == job.model, waiting)
        insertion = jobs.insert().values(
            id=job_id,
            model=job.model,
            optional_nodes=json.dumps(sorted(job.optional_nodes)),
            details=json.dumps(job.details),
            created_at=self._now,
        )
        with self._database.writing() as connection:
            if connection.execute(count).scalar_one() >= room:
                return None
            row = connection.execute(insertion.returning(jobs)).one()
            if time.monotonic() > job.deadline:
                raise DatabaseAway("it was too slow to store a job")
        return _record(row)

    def get(self, job_id: str) -> JobRecord | None:
        with self._database.reading() as connection:
            row = connection.execute(sa.select(jobs).where(jobs.c.id == job_id)).first()
        return _record(row) if row else None

    def get_many(self, job_ids: Collection[str]) -> dict[str, JobRecord]:
        with self._database.reading() as connection:
            rows = connection.execute(sa.select(jobs).where(jobs.c.id.in_(job_ids)))
            return {row.id: _record(row) for row in rows}

    def page(self, after: str | None, count: int, *, newest_first: bool) -> list[JobRecord] | None:
        """None if there is no job `after`."""
        query = sa.select(jobs).order_by(jobs.c.number.desc() if newest_first else jobs.c.number).limit(count)
        with self._database.reading() as connection:
            if after:
                if (last := connection.scalar(sa.select(jobs.c.number).where(jobs.c.id == after))) is None:
                    return None
                query = query.where(jobs.c.number < last if newest_first else jobs.c.number > last)
            return list(map(_record, connection.execute(query)))

    def delete(self, job_id: str) -> list[Claim]:
        with self._database.writing() as connection:
            return _delete(connection, jobs.c.id == job_id)

    def look(self, model: str, owner: str) -> QueueView:
        query = sa.select(jobs.c.id, jobs.c.attempt, jobs.c.owner, self._is_abandoned.label("is_abandoned"))
        with self._database.reading() as connection:
            rows = connection.execute(query.where(is_unfinished, jobs.c.model == model)).all()
        return QueueView(
            {Claim(row.id, row.attempt) for row in rows if row.owner == owner},
            sum(row.owner is None for row in rows),
            sum(bool(row.is_abandoned) for row in rows),
        )

    def claim(
        self,
        model: str,
        owner: str,
        lease_s: float,
        *,
        nodes: Set[str],
        most_fruitless: float,
        abandoned_too: bool,
        except_for: Set[str] = frozenset(),
    ) -> tuple[JobRecord, float] | None:
        """The oldest job that nobody holds and that `nodes` can run, with its age in seconds.

        None too if that one has had more than `most_fruitless` attempts, so that no younger one overtakes it.
        """
        is_free = jobs.c.owner.is_(None) | (self._is_abandoned if abandoned_too else sa.false())
        oldest = sa.select(jobs).where(is_unfinished, jobs.c.model == model, is_free).order_by(jobs.c.number)
        with self._database.writing() as connection:
            rows = [each for each in connection.execute(oldest) if each.id not in except_for]
            row = next((each for each in rows if _record(each).optional_nodes <= nodes), None)
            if not row or row.fruitless_attempts > most_fruitless:
                return None
            update = jobs.update().values(
                owner=owner,
                leased_until=self._now + lease_s,
                attempt=row.attempt + 1,
                fruitless_attempts=row.fruitless_attempts + 1,  # now, since a server that dies cannot
                restarts=row.restarts + row.has_started,
            )
            row = connection.execute(update.where(jobs.c.id == row.id).returning(jobs)).one()
        return _record(row), row.leased_until - lease_s - row.created_at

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
        self,
        claim: Claim,
        report: Report,
        outcome: int | Failure,
        max_bytes: int,
        details: dict[str, Any] | None = None,
    ) -> list[Claim]:
        """`outcome` is the result's size. Returns the results whose files are to be deleted.

        Those are the oldest, if the size limit is passed, or this one if the claim is void.
        """
        ending: dict[str, Any] = {"finished_at": self._now, "owner": None, "leased_until": None}
        if details:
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
            return _make_room(connection, max_bytes)

    def expire(self, max_age_s: float, max_bytes: int) -> list[Claim]:
        """Delete some of what is past the limits. Call it until it returns nothing."""
        with self._database.writing() as connection:
            before = connection.execute(sa.select(self._now)).scalar_one() - max_age_s
            old = sa.select(jobs.c.number).where(is_finished, jobs.c.finished_at < before).limit(BATCH)
            return _delete(connection, jobs.c.number.in_(old)) or _make_room(connection, max_bytes)


def _is_held(claim: Claim) -> sa.ColumnElement[bool]:
    """A lease that has run out still counts, as long as nobody else has claimed the job."""
    return sa.and_(jobs.c.id == claim.id, jobs.c.attempt == claim.attempt, jobs.c.owner.is_not(None))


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


def _make_room(connection: sa.Connection, max_bytes: int) -> list[Claim]:
    """The oldest results go first."""
    if (excess := connection.execute(sa.select(store.c.result_bytes)).scalar_one() - max_bytes) <= 0:
        return []
    results = sa.select(jobs.c.number, jobs.c.result_bytes).where(is_finished, jobs.c.result_bytes > 0)
    numbers = []
    for number, size in connection.execute(results.order_by(jobs.c.finished_at).limit(BATCH)).all():
        if excess > 0:
            numbers.append(number)
            excess -= size
    return _delete(connection, jobs.c.number.in_(numbers))


def _record(row: sa.Row[Any]) -> JobRecord:
    return JobRecord(
        row.id,
        row.attempt,
        frozenset(json.loads(row.optional_nodes)),
        json.loads(row.details),
        Report(row.has_started, row.progress, row.restarts),
        row.fruitless_attempts,
        row.created_at,
        row.finished_at,
        row.result_bytes,
        row.failure and Failure(**json.loads(row.failure)),
    )
