"""The store of kept weights, shared by real processes."""

import contextlib
import errno
import select
import subprocess
import sys

import pytest

from mstar.checkpoint.kept.memory_file import MemoryFile
from mstar.checkpoint.kept.weight_store import WeightStore
from test.support.server import environment

MB = 2**20
# Each line of its input is a command, which it answers with a line.
RANK = """
import sys
from mstar.checkpoint.kept.weight_store import WeightStore

rank, timeout_s, *descriptors = sys.argv[1:]
store = WeightStore(tuple(map(int, descriptors)), float(timeout_s))
store.attach(int(rank))

def produce(byte, pauses):
    yield bytes([byte]) * 2**19
    if pauses:
        print("half way", flush=True)
        sys.stdin.readline()
    yield bytes([byte]) * 2**19

while line := sys.stdin.readline():
    match line.split():
        case ["finish"]:
            store.finish_load()
            print("finished", flush=True)
        case [verb, key, byte]:
            try:
                pages = store.get(key, 2**20, lambda: produce(int(byte), verb == "pause"))
                print(*set(bytes(pages)), flush=True)
            except TimeoutError as error:
                print(error, flush=True)
"""


class Rank(subprocess.Popen):
    def say(self, line):
        self.stdin.write(f"{line}\n".encode())

    def answer(self):
        assert select.select([self.stdout], [], [], 60)[0], "waited 60 s for a rank's answer"
        return self.stdout.readline().decode().strip()

    def ask(self, line):
        self.say(line)
        return self.answer()

    def end(self):
        self.kill()
        self.wait(30)


@pytest.fixture
def store():
    with contextlib.closing(WeightStore.create(10)) as store:
        yield store


@pytest.fixture
def start(store):
    with contextlib.ExitStack() as stack:

        def start(rank, timeout_s=60):
            command = [sys.executable, "-c", RANK, *map(str, (rank, timeout_s, *store.descriptors))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            process = stack.enter_context(
                Rank(command, pass_fds=store.descriptors, env=environment(), **pipes)
            )
            stack.callback(process.end)
            return process

        yield start


def test_one_rank_writes_an_entry_that_outlives_it_and_the_others_wait(store, start):
    writer, waiter, hasty = start(0), start(1), start(2, timeout_s=0.2)
    assert writer.ask("pause a 1") == "half way"
    waiter.say("get a 2")
    assert hasty.ask("get a 3") == "waited 0.2 s for another rank to load a"
    assert writer.ask("go on") == waiter.answer() == "1"
    writer.end()
    assert start(0).ask("get a 4") == "1"
    assert store.bytes_held == MB


def test_what_a_killed_writer_left_is_never_served_and_is_written_again_in_place(store, start):
    writer, waiter = start(0), start(1)
    assert writer.ask("pause a 1") == "half way"
    assert store.bytes_held == MB / 2
    waiter.say("get a 2")
    writer.end()
    assert waiter.answer() == "2"
    assert store.bytes_held == MB


def test_trimming_spares_living_ranks_and_the_latest_loads_of_the_named_ones(store, start):
    old, dropped, living = start(0), start(1), start(2)
    for rank, key in (old, "old"), (old, "both"), (dropped, "dropped"), (living, "living"):
        assert (rank.ask(f"get {key} 1"), rank.ask("finish")) == ("1", "finished")
    old.end()
    dropped.end()
    new = start(0)
    assert new.ask("get both 2") == "1"
    assert store.trim([0]) == MB, "a load in progress may yet want what the one before it used"
    assert new.ask("finish") == "finished"
    new.end()
    assert store.trim([0]) == MB
    assert store.bytes_held == 2 * MB
    answers = {key: living.ask(f"get {key} 2") for key in ("old", "both", "dropped", "living")}
    assert answers == {"old": "2", "both": "1", "dropped": "2", "living": "1"}


def test_a_write_to_a_mapping_does_not_reach_the_store(store):
    store.attach(0)
    store.get("a", 3, lambda: [b"abc"]).cast("B")[0] = 0
    assert bytes(store.find("a")) == b"abc"


def test_a_full_store_takes_nothing_new_and_serves_what_it_has(store):
    store.attach(0)
    assert store.get("a", MB, lambda: [bytes(MB)], capacity=MB)
    assert store.get("b", 1, lambda: [b"b"], capacity=MB) is None
    assert len(store.get("a", MB, list, capacity=MB)) == MB


def test_too_many_bytes_are_refused_and_spoil_no_neighbour(store):
    store.attach(0)
    with pytest.raises(ValueError, match="0 bytes were given"):
        store.get("a", 1, list)
    store.get("b", 1, lambda: [b"b"])
    with pytest.raises(ValueError, match="for an entry of 1"):
        store.get("a", 1, lambda: [bytes(MB)])
    assert (store.find("a"), bytes(store.find("b"))) == (None, b"b")


def test_it_works_in_a_sandbox_that_cannot_punch_holes(store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(MemoryFile, "punch_hole", refuse)
    store.attach(0)
    assert bytes(store.get("a", 1, lambda: [b"a"])) == b"a"
