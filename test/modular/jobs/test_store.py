"""The job store, on SQLite and on PostgreSQL."""

import itertools
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from mstar.config import ConfigError, Results
from mstar.jobs import schema
from mstar.jobs.records import DatabaseAway, Failure, JobInput, NewJob, Report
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


def create(store, model="m", room=100, nodes=(), deadline=math.inf):
    return store.create(
        NewJob(model, frozenset(nodes), {"prompt": INPUT.request.prompt}, deadline), INPUT, "a", room
    )


def claim(store, owner="a", lease_s=60, **options):
    options = {"nodes": set(), "most_fruitless": math.inf, "abandoned_too": True} | options
    claimed = store.table.claim("m", owner, lease_s, **options)
    return claimed and claimed[0]


def complete(store, job, data=b"12345", **limits):
    store.write_result(job.claim, data)
    return store.finish(job.claim, HALF_WAY, len(data), Results(**limits))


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


def test_a_job_is_left_for_a_server_with_the_nodes_that_it_needs(store):
    special, plain = create(store, nodes=["encoder"]), create(store)
    assert [claim(store).id, claim(store), claim(store, nodes={"encoder"}).id] == [plain.id, None, special.id]


def test_a_job_that_must_run_alone_is_not_overtaken_while_it_waits(store):
    suspect, _ = create(store), create(store)
    claim(store, lease_s=EXPIRED)
    assert [claim(store, most_fruitless=0), claim(store).id] == [None, suspect.id]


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
    assert create(store, room=1) and not create(store, room=1)
    claim(store, "b")
    assert create(store, room=1) and names(store) == ["0.input"] * 2


def test_after_a_takeover_the_old_owner_can_change_nothing(store):
    create(store)
    old, new = claim(store, "a", EXPIRED), claim(store, "b")
    store.table.renew({old.claim: HALF_WAY}, 60)
    store.table.hand_back(old.claim, HALF_WAY, is_blameless=True)
    assert not complete(store, old, b"stale")
    assert (store.table.get(new.id), store.table.look("m", "b").held) == (new, {new.claim})
    assert complete(store, new) and not complete(store, old, b"stale")
    assert (names(store), store.folder.result_of(new.claim).read_bytes()) == (["2.result"], b"12345")


def test_a_lease_that_has_run_out_can_be_renewed_until_another_takes_it(store):
    create(store)
    job = claim(store, lease_s=EXPIRED)
    assert not claim(store, "b", abandoned_too=False)
    store.table.renew({job.claim: AT_START}, 60)
    assert not claim(store, "b")


def test_finishing_again_after_a_lost_answer_keeps_the_result_and_counts_it_once(store):
    create(store)
    job = claim(store)
    assert complete(store, job, max_bytes=5) and store.finish(job.claim, HALF_WAY, 5, Results(max_bytes=5))
    assert (store.table.get(job.id).status, names(store)) == ("completed", ["1.result"])


def test_progress_never_falls_and_only_attempts_that_get_no_further_are_counted(store):
    create(store)
    counts = []
    for progress, is_drained in (50, False), (40, False), (50, True), (50, False), (51, False), (0, False):
        counts.append((job := claim(store)).fruitless_attempts)
        store.table.hand_back(job.claim, Report(True, progress, job.report.restarts), is_blameless=is_drained)
    assert (counts, store.table.get(job.id).report) == ([1, 2, 3, 3, 4, 2], Report(True, 51, 5))


def test_the_oldest_results_make_room_whichever_server_wrote_them(store, open_store):
    failed, *jobs = (create(store) for _ in range(4))
    store.finish(claim(store).claim, AT_START, Failure("400", "no \0"), Results())
    for each in (store, open_store(), open_store()):
        complete(each, claim(each), max_bytes=10)
    assert (listed(store), names(store)) == ([failed.id, jobs[1].id, jobs[2].id], ["1.result"] * 2)
    assert store.table.get(failed.id).failure == Failure("400", "no \0")
    store.delete(jobs[2].id)
    store.expire(Results(max_bytes=5))
    assert listed(store) == [failed.id, jobs[1].id]


def test_only_finished_jobs_expire(store):
    _, waiting = create(store), create(store)
    complete(store, claim(store))
    store.expire(Results.model_construct(max_age_s=-1))
    assert (listed(store), names(store)) == ([waiting.id], ["0.input"])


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
    before = {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}
    with pytest.raises(ConfigError, match=f"has format {schema.FORMAT + 1}, from a newer release"):
        open_store()
    assert {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")} == before
    assert store.table.get(job.id) == job


def test_two_databases_on_one_folder_leave_each_others_files(postgres, tmp_path):
    first, second = JobStore.open(tmp_path, None), JobStore.open(tmp_path, postgres.new_database())
    create(first), complete(first, claim(first))
    assert (second.collect_orphans(), names(first)) == (0, ["1.result"])
    first.database.close(), second.database.close()


def test_a_server_without_the_shared_volume_is_refused(postgres, tmp_path):
    JobStore.open(tmp_path / "a", url := postgres.new_database()).database.close()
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
