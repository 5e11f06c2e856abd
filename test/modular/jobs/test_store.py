"""The job store, on SQLite and on PostgreSQL."""

import itertools
import math
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from mstar.config import ConfigError, Results
from mstar.jobs import host_lock, schema
from mstar.jobs.location import locate_store
from mstar.jobs.records import DatabaseAway, Failure, IdempotencyKey, JobInput, NewJob, NoRoom, Report, Room
from mstar.jobs.store import JobStore
from mstar.models import Request
from test.support.programs import PASSWORD
from test.support.ranks import free_port
from test.support.server import environment

INPUT = JobInput(Request("video", "a \0 föx'); --", {"big": 2**70}, (b"\xff\0",), 7), {"fps": 24.0}, "abc")
AT_START, HALF_WAY = Report(False, 0, 0), Report(True, 50, 0)
EXPIRED = -1


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None


@pytest.fixture
def open_store(url, tmp_path, request):
    def open_store(root=tmp_path):
        store = JobStore.open(root, url)
        request.addfinalizer(store.database.close)
        return store

    return open_store


@pytest.fixture
def store(open_store):
    return open_store()


def create(
    store, model="m", room=100, nodes=(), deadline=math.inf, weights="w", key=None, max_bytes=10**9, apart=()
):
    details = {"prompt": INPUT.request.prompt}
    new = NewJob(model, {"checkpoint": weights}, frozenset(nodes), details, deadline, key)
    return store.create(new, INPUT, "a", Room(room, max_bytes, apart))


def look(store, max_bytes=10**9, except_for=()):
    return store.table.look("m", max_bytes, except_for)


def claim(store, owner="a", lease_s=60):
    """The oldest job that waits."""
    while True:
        view = look(store)
        if not (waiting := view.heads + [job for job in view.claimed if job.is_abandoned]):
            return None
        if claimed := store.table.claim(min(waiting, key=lambda job: job.number), owner, lease_s):
            return claimed[0]


def complete(store, job, data=b"12345", **limits):
    store.write_result(job.claim, data)
    return store.finish(job.claim, HALF_WAY, len(data), Results(**limits), job.details)


def listed(store):
    return [job.id for job in store.table.page(None, 100, newest_first=False)]


def names(store):
    return sorted(file.path.name.partition(".")[2] for file in store.folder.files())


def test_a_job_comes_back_as_it_went_in(store, open_store):
    job = create(store)
    again = open_store()
    assert (again.table.get(job.id), again.read_input(job.id)) == (job, INPUT)
    assert (job.status, job.details["prompt"]) == ("queued", INPUT.request.prompt)


def test_the_oldest_job_of_the_model_is_claimed_first(store):
    _, first, second = create(store, "another"), create(store), create(store)
    assert [claim(store).id, claim(store).id, claim(store)] == [first.id, second.id, None]


def test_no_kind_of_job_hides_another(store):
    kinds = [{}, {"nodes": ["encoder"]}, {"weights": "other"}, {"weights": "other", "nodes": ["sound"]}]
    firsts, seconds = ([create(store, **kind) for kind in kinds] for _ in range(2))
    assert sorted(look(store).heads, key=lambda job: job.number) == firsts
    heads = look(store, except_for=[firsts[1].number, *range(100, 70_000)]).heads
    assert {job.id for job in heads} == {job.id for job in (firsts[0], seconds[1], *firsts[2:])}


def test_a_claim_costs_the_same_with_50_000_waiting_jobs_as_with_50(store, url, monkeypatch):
    def add(count):
        """Some for other weights come first, as after a change of checkpoint."""
        ids = (f"video_{number:032x}" for number in itertools.islice(numbers, count))
        row = {"model": "m", "optional_nodes": "[]", "details": "{}", "created_at": 0}
        rows = [
            row | {"id": each, "identity": '{"a": "b"}' * (at < count / 2)} for at, each in enumerate(ids)
        ]
        with store.database.writing() as connection:
            connection.execute(schema.jobs.insert(), rows)

    def work_of_a_job():
        """In SQLite's instructions, or in the pages that PostgreSQL reads."""
        statements = []

        def record(_connection, _cursor, statement, parameters, *_):
            statements.append((statement, parameters))

        sa.event.listen(sa.Engine, "before_cursor_execute", record)
        try:
            complete(store, claim(store))
        finally:
            sa.event.remove(sa.Engine, "before_cursor_execute", record)
        queries = [each for each in statements if "mstar_jobs" in each[0]]
        with store.database.reading() as connection:  # which rolls back
            if url:
                explain = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) "
                plans = [connection.exec_driver_sql(explain + q, p).scalar()[0]["Plan"] for q, p in queries]
                return sum(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] for plan in plans)
            steps = []
            connection.connection.set_progress_handler(lambda: steps.append(1), 1)
            for query in queries:
                connection.exec_driver_sql(*query).close()
            connection.connection.set_progress_handler(None, 1)
            return len(steps)

    monkeypatch.delattr("mstar.jobs.folder._files_in")  # nor may it list the jobs' inputs
    numbers = itertools.count()
    add(50)
    few = work_of_a_job()
    add(50_000)
    assert 0 < work_of_a_job() < (4 if url else 1.1) * few  # an index gets deeper, and 50 rows are one page


def test_a_key_makes_one_job_whichever_server_gets_it_and_however_full_the_store_is(open_store):
    key = IdempotencyKey("key", "body")
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda _: create(open_store(), key=key), range(4)))
    store = open_store()
    assert (listed(store), names(store)) == ([*{job.id for job in jobs}], ["0.input"])
    assert create(store, key=key._replace(request_digest="other"), room=0, max_bytes=0) == jobs[0]
    assert store.table.get_by_key("key").request_digest == "body"


def test_a_job_whose_client_has_been_told_to_try_again_is_not_stored(store):
    with pytest.raises(DatabaseAway):
        create(store, deadline=0)
    assert listed(store) == []


def test_servers_that_start_and_claim_at_once_get_each_job_once(open_store):
    def work(owner):
        store = open_store()
        created = [create(store).id for _ in range(5)]
        return created, [job.id for job in iter(lambda: claim(store, owner), None)]

    with ThreadPoolExecutor(6) as pool:
        created, claimed = ([*itertools.chain(*each)] for each in zip(*pool.map(work, "abcdef"), strict=True))
    assert (len(claimed), set(claimed)) == (30, set(created))


def test_the_queue_has_a_limit_that_jobs_on_other_servers_do_not_count_against(store):
    assert create(store, room=1).id and create(store, room=1) is NoRoom.IN_QUEUE
    claim(store, "b")
    assert create(store, room=1).id and names(store) == ["0.input"] * 2
    (kind,) = store.table.count_waiting("m")
    assert create(store, room=1, nodes=["encoder"], apart=[kind]).id  # nor do those that this one cannot run


def test_a_server_of_release_0_1_finds_a_node_that_it_lacks_in_each_new_job(store):
    job = create(store, nodes=["encoder"])
    with store.database.reading() as connection:
        assert connection.scalar(sa.select(schema.jobs.c.optional_nodes)) == '["encoder", "format 2"]'
    assert job.optional_nodes == {"encoder"}


def test_after_a_takeover_the_old_owner_can_change_nothing(store):
    create(store)
    old, new = claim(store, "a", EXPIRED), claim(store, "b")
    store.table.renew({old.claim: HALF_WAY}, 60)
    store.table.hand_back(old.claim, HALF_WAY, is_blameless=True)
    assert not complete(store, old, b"stale")
    assert look(store).claimed == [new]
    assert complete(store, new) and not complete(store, old, b"stale")
    assert (names(store), store.folder.result_of(new.claim).read_bytes()) == (["2.result"], b"12345")


def test_a_lease_that_has_run_out_can_be_renewed_until_another_takes_it(store):
    create(store)
    job = claim(store, lease_s=EXPIRED)
    (seen,) = look(store).claimed
    store.table.renew({job.claim: AT_START}, 60)
    assert seen.is_abandoned and not store.table.claim(seen, "b", 60)


def test_finishing_again_after_a_lost_answer_keeps_the_result_and_counts_it_once(store):
    create(store)
    job = claim(store)
    assert complete(store, job) and store.finish(job.claim, HALF_WAY, 5, Results(), {})
    assert (look(store, max_bytes=5).is_full, look(store, max_bytes=6).is_full) == (True, False)
    assert (store.table.get(job.id).status, names(store)) == ("completed", ["1.result"])


def test_progress_never_falls_and_only_attempts_that_get_no_further_are_counted(store):
    create(store)
    counts = []
    for progress, is_drained in (50, False), (40, False), (50, True), (50, False), (51, False), (0, False):
        counts.append((job := claim(store)).fruitless_attempts)
        store.table.hand_back(job.claim, Report(True, progress, job.report.restarts), is_blameless=is_drained)
    assert (counts, store.table.get(job.id).report) == ([1, 2, 3, 3, 4, 2], Report(True, 51, 5))


def test_only_fetched_results_make_room_whichever_server_wrote_them(store, open_store):
    failed, *jobs = (create(store) for _ in range(5))
    store.finish(claim(store).claim, AT_START, Failure("400", "no \0"), Results(), {})
    for each in (store, open_store(), open_store()):
        complete(each, claim(each), max_bytes=10)
    store.expire(Results(max_bytes=10))
    assert (names(store).count("1.result"), create(store, max_bytes=10)) == (3, NoRoom.IN_STORE)
    assert store.table.get(failed.id).failure == Failure("400", "no \0")
    store.table.mark_fetched(jobs[2].id)
    assert look(store, max_bytes=10).is_full
    store.table.mark_fetched(jobs[1].id)
    assert not look(store, max_bytes=10).is_full
    store.expire(Results(max_bytes=10))
    assert len(listed(store)) == 5  # a download that has broken off can be repeated
    with store.database.writing() as connection:
        connection.execute(schema.jobs.update().values(fetched_at=schema.jobs.c.fetched_at - 601))
    complete(store, claim(store), max_bytes=15)
    assert listed(store) == [failed.id, jobs[0].id, jobs[1].id, jobs[3].id]


@pytest.mark.parametrize(("max_age_s", "kept"), [(None, [0, 2, 3]), (10**6, [0, 1, 2, 3]), (3600, [3])])
def test_a_job_goes_when_it_says_and_unfetched_only_by_the_operators_word(store, max_age_s, kept):
    jobs = unfetched, long_fetched, just_fetched, _ = [create(store) for _ in range(4)]
    for _ in range(3):
        complete(store, claim(store))
    store.table.mark_fetched(long_fetched.id)
    with store.database.writing() as connection:
        times = {
            name: schema.jobs.c[name] - 2 * 86400 for name in ("created_at", "finished_at", "fetched_at")
        }
        connection.execute(schema.jobs.update().values(times))
    now, limits = store.table.mark_fetched(just_fetched.id).fetched_at, Results(max_age_s=max_age_s)
    promised = [job.id for job in jobs if (store.table.get(job.id).expires_at(limits) or math.inf) > now]
    store.expire(limits)
    assert listed(store) == promised == [jobs[index].id for index in kept]
    assert max_age_s or store.table.get(unfetched.id).expires_at(limits) is None


def test_jobs_are_listed_by_status(store):
    ids = [create(store).id for _ in range(4)]
    complete(store, claim(store))
    store.finish(claim(store).claim, AT_START, Failure("400", "no"), Results(), {})
    store.table.renew({claim(store).claim: HALF_WAY}, 60)
    statuses = ["completed", "failed", "in_progress", "queued"]
    pages = [store.table.page(None, 9, newest_first=True, status=each) for each in statuses]
    assert [[job.id for job in page] for page in pages] == [[each] for each in ids]


@pytest.mark.parametrize("umask", [0o022, 0o077])
@pytest.mark.parametrize(
    ("folder_mode", "modes"),
    [
        (0o755, {0o700, 0o600}),
        (0o1777, {0o700, 0o600}),
        (0o770, {0o2770, 0o660}),
        (0o2777, {0o2770, 0o660}),
        (0o2750, {0o2750, 0o640}),
    ],
)
def test_the_store_is_its_owners_or_its_folders_groups(tmp_path, request, umask, folder_mode, modes):
    request.addfinalizer(partial(os.umask, os.umask(umask)))
    if os.geteuid() == 0:
        os.chown(tmp_path, -1, 4321)
    tmp_path.chmod(folder_mode)
    store = JobStore.open(*locate_store(Results(folder=str(tmp_path)), 0))
    request.addfinalizer(store.database.close)
    create(store), create(store), complete(store, claim(store)), store.expire(Results())
    found = [each.stat() for each in tmp_path.rglob("*")]
    assert len(found) == 11 and {stat.S_IMODE(each.st_mode) for each in found} == modes
    assert {each.st_gid for each in found} == {os.getegid() if 0o700 in modes else tmp_path.stat().st_gid}


def test_a_store_that_was_open_to_all_is_closed(tmp_path):
    (tmp_path / "mstar-jobs").mkdir()
    (tmp_path / "mstar-jobs").chmod(0o755)
    root, _ = locate_store(Results(folder=str(tmp_path)), 0)
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


def test_each_host_name_and_port_has_a_store_in_the_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7")
    assert locate_store(Results(), 8001) == (tmp_path / "mstar/gpu7-8001/mstar-jobs", None)
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    with pytest.raises(ConfigError, match=r"results\.folder: cannot write in /dev/null/mstar/gpu7-8001"):
        locate_store(Results(), 8001)
    monkeypatch.setenv("MSTAR_RESULTS_FOLDER", str(tmp_path / "volume"))
    assert locate_store(Results(), 8001)[0].parent == tmp_path / "volume"
    assert locate_store(Results(folder=str(tmp_path / "own")), 8001)[0].parent == tmp_path / "own"


def test_sqlite_serves_one_host_at_a_time(tmp_path, monkeypatch, request):
    """A thread stands in for each host."""
    monkeypatch.setattr(host_lock, "kernel_id", lambda: threading.current_thread().name)
    monkeypatch.setattr(host_lock, "RENEW_S", 0.02)
    with ThreadPoolExecutor(1, "first") as first_host:
        first, is_frozen = first_host.submit(JobStore.open, tmp_path, None).result(), threading.Event()
        request.addfinalizer(first.database.close)

        def serve():
            while not is_frozen.wait(0.01):
                look(first)

        serving = first_host.submit(serve)
        try:
            with pytest.raises(ConfigError, match=f"the host {socket.gethostname()} is using .* PostgreSQL"):
                JobStore.open(tmp_path, None)
        finally:
            is_frozen.set()
        serving.result()
        monkeypatch.setattr(host_lock, "SILENCE_S", 0.1)
        request.addfinalizer((second := JobStore.open(tmp_path, None)).database.close)
        assert create(second).id
        with pytest.raises(ConfigError, match="a second host would corrupt SQLite"):
            first_host.submit(look, first).result()


def test_orphans_are_collected_and_no_other_file(store, tmp_path):
    done, running = create(store), create(store)
    complete(store, claim(store))
    claim(store, lease_s=EXPIRED), claim(store)
    work, results, unknown = store.folder.path / "work", store.folder.path / "results", "video_" + "0" * 32
    orphans = [
        work / f"{done.id}.1.snapshot",
        work / f"{unknown}.1.snapshot",
        results / f"{unknown}.1.result",
    ]
    orphans += [results / f"{running.id}.1.result", work / f"{running.id}.1.snapshot.partial"]
    orphans += [old_input := work / f"video_{'1' * 32}.0.input"]
    others = [
        work / f"{unknown}.0.input",
        work / f"{running.id}.1.snapshot",
        results / f"{running.id}.2.result",
    ]
    others += [tmp_path / f"{unknown}.1.result", results / f"{unknown}.mp4", work / "notes.txt"]
    for file in orphans + others:
        file.touch()
    os.utime(old_input, (0, 0))
    before = set(tmp_path.rglob("*"))
    assert store.collect_orphans() == len(orphans)
    assert before - set(tmp_path.rglob("*")) == set(orphans)


def test_the_migrations_make_the_schema(store):
    with store.database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert context.get_current_revision() == str(schema.FORMAT)
        assert compare_metadata(context, schema.metadata) == []


def test_a_store_of_a_newer_release_is_refused_untouched(store, open_store, tmp_path):
    job = create(store)
    with store.database.writing() as connection:
        connection.execute(sa.text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '{schema.FORMAT + 1}'"))
    store.database.close()

    def contents():
        files = (each for each in tmp_path.rglob("*") if not each.name.endswith("-host"))
        return {each: each.is_file() and each.read_bytes() for each in files}

    before = contents()
    with pytest.raises(ConfigError, match=f"has format {schema.FORMAT + 1}, from a newer release"):
        open_store()
    assert contents() == before
    assert store.table.get(job.id) == job


def test_two_databases_on_one_folder_leave_each_others_files(postgres, tmp_path):
    first, second = JobStore.open(tmp_path, None), JobStore.open(tmp_path, postgres.new_database())
    create(first), complete(first, claim(first))
    assert (second.collect_orphans(), names(first)) == (0, ["1.result"])
    first.database.close(), second.database.close()


def test_a_server_without_the_shared_volume_is_refused(postgres, tmp_path):
    JobStore.open(tmp_path, url := postgres.new_database()).database.close()
    with pytest.raises(ConfigError, match="Every server needs the same volume") as error:
        JobStore.open(tmp_path / "b", url)
    assert PASSWORD not in str(error.value)


def test_a_server_that_freezes_in_a_transaction_loses_its_lock(postgres, tmp_path):
    store = JobStore.open(tmp_path, url := postgres.new_database())
    script = (
        "import os, sys; from mstar.jobs.database import Database\n"
        f"with Database(sys.argv[1]).writing(): os.kill(os.getpid(), {signal.SIGSTOP:d})"
    )
    with subprocess.Popen([sys.executable, "-c", script, url], env=environment()) as frozen:
        try:
            assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1])
            assert create(store)
        finally:
            frozen.kill()
            store.database.close()


@pytest.mark.parametrize(
    ("template", "kind"),
    [
        ("postgresql://mstar:wrong-{secret}@127.0.0.1:{port}/postgres", ConfigError),
        ("postgresql://127.0.0.1:{port}/postgres?user=mstar&password=wrong-{secret}", ConfigError),
        ("postgresql://mstar:{secret}@127.0.0.1:{port}/no_such_database", ConfigError),
        ("postgresql://mstar:{secret}@127.0.0.1:{unused}/postgres", DatabaseAway),
        ("postgresql://mstar:at@{secret}@127.0.0.1:{port}/postgres", ConfigError),
        ("postgresql://mstar:{secret}/postgres", ConfigError),
        ("mysql://mstar:{secret}@127.0.0.1/postgres", ConfigError),
        ("host=127.0.0.1 password={secret}", ConfigError),
    ],
)
def test_no_error_holds_the_password(postgres, tmp_path, template, kind):
    with pytest.raises(kind) as error:
        JobStore.open(tmp_path, template.format(secret=PASSWORD, port=postgres.port, unused=free_port()))
    assert PASSWORD not in str(error.value)
    assert error.value.__context__ is None or error.value.__suppress_context__
