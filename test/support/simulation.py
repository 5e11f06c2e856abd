"""The real conductor on simulated ranks and in virtual time: no process, no socket and no waiting.

A request's `deed` is what its first rank does at the last `core` step: "exit", "oom_kill", "raise" or "hang".
With `saves` it saves a snapshot after each step: "inline", or "by_handle" with a large tensor.
"""

import asyncio
import contextlib
import selectors
import signal
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from mstar.cluster.clock import Clock
from mstar.cluster.leader_link import FollowerJoined, HostLost
from mstar.conductor.conductor import Conductor
from mstar.conductor.config_watcher import ConfigWatcher
from mstar.config import DeploymentConfig
from mstar.models import Model, Output, Refused, Request
from mstar.protocol import hosts, values
from mstar.protocol import ranks as messages
from mstar.protocol.template import RunPaths
from mstar.storage.objects import new_name
from test.support.sized import Sized

STEP_S = 0.1
STORE_S = 0.15
LOAD_S = 1.0
STEP_TIMEOUT_S = 3
LAYOUTS = {
    "one": [("core", [0, 1], 2), ("tail", [0], 1)],
    "two": [("core", [0, 1, 2, 3], 2), ("tail", [0, 2], 1)],
    "four": [("core", [0, 1, 2, 3], 1), ("tail", [0, 1, 2, 3], 1)],
    "tail_apart": [("core", [0, 1, 2, 3], 2), ("tail", [4], 1)],
    "tail_shared": [("core", [0, 1, 2, 3], 2), ("tail", [0], 1)],
    "joined": [("core", [0, 1, 2, 3], 2), ("tail", [1, 2], 2)],
    "elastic": [("core", [0, 1, 2, 3], 2, 2, 1), ("tail", [3], 1)],
    "rows": [("core", [0, 1, 2, 3], 1, 4, 2), ("tail", [0], 1)],
}


def node_groups(layout):
    """Each entry of a layout has its node, ranks and `tp_size`, and may have `sp_size` and `min_sp_size`."""
    keys = "node_names", "ranks", "tp_size", "sp_size", "min_sp_size"
    return [dict(zip(keys, entry, strict=False)) for entry in LAYOUTS[layout]]


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Where it would sleep until its next timer, it moves its clock there."""

    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def time(self):
        return self.now

    def run_in_executor(self, _, function, *args):
        async def inline():
            return function(*args)

        return self.create_task(inline())

    def _skip(self, timeout):
        assert timeout is not None, "nothing will ever happen"
        self.now += timeout
        return []


class Counting(Sized, Model):
    """`core` counts a request's steps in its state, so a state that was lost in silence shows."""

    nodes = {"core": "", "tail": ""}  # noqa: RUF012

    def accept(self, request):
        return request

    def cost(self, job):
        return job.params.get("steps", 1)

    async def run(self, session, job):
        steps = job.params.get("steps", 1)
        start = (session.load_snapshot() or [0])[0]
        for index in range(start, steps):
            deed = job.params.get("deed") if index == steps - 1 else None
            method, saves = job.params.get("method", "count"), job.params.get("saves")
            count, tensor = await session.call(
                "core", method, deed=deed, start=start, saves=saves, holds=job.params.get("holds", 0)
            )
            session.emit(Output("text", str(count).encode()))
            if saves:
                await session.save_snapshot([count, tensor], count / steps)
            if job.params.get("idles_s"):
                await asyncio.sleep(job.params["idles_s"])
        await session.call("tail", "encode", deed=job.params.get("in_background"))


class CountingWithCanary(Counting):
    def canary(self):
        return Request("text", "canary")


@dataclass(eq=False)
class Rank:
    number: int
    generation: int
    instances: tuple
    step: int | None = None
    is_paused: bool = False
    is_stuck: bool = False  # its main thread
    states: Counter = field(default_factory=Counter)  # steps counted, by session
    releases: list = field(default_factory=list)  # read once the step is over


class SimulatedHost:
    """Takes the place of `LocalHost`. The ranks in `broken` warm up, and then do that deed in every step."""

    index, address, paths = 0, "127.0.0.1", RunPaths("/nonexistent")

    def __init__(self, config, host_count, loop, device_bytes):
        self.host_count = host_count
        self.unloadable = set()  # ranks, and sizes of TP as "tp2", whose load raises
        self.load_s = LOAD_S
        self.load_error = "MemoryError"
        self.trimmed_at = []  # for each `Trim`, the sizes of TP that ran
        self.stored = set()  # the names of all objects that were ever written
        self.removed = set()  # those of them that a cleaner has taken
        self.trials = Counter()  # of its device, by rank
        self.dead_devices = {}  # by rank: "raise" or "hang", in the next trial
        self.sizes = {}  # the GB that each session holds
        self.steps_run = Counter()  # by node, whether or not they finished
        self.ranks = list(range(config.world_size))
        self.clock = Clock(loop.time)
        self.events = asyncio.Queue()
        self.prepared = hosts.Prepared("simulated", "cpu", None, {}, device_bytes=device_bytes)
        self.living = {}
        self.broken = {}
        self.launches = Counter()  # by rank
        self._loop = loop
        self._last_step = None

    async def run(self):
        self.events.put_nowait(self.prepared)
        ticks = 0
        while True:
            await asyncio.sleep(2)
            ticks += 1
            for rank in self.living.values():
                if not rank.is_paused and not rank.is_stuck:
                    self._report(rank, messages.Heartbeat(ticks))

    def send(self, command):
        match command:
            case hosts.Launch():
                for number in command.ranks:
                    assert number not in self.living, f"rank {number} was launched beside its predecessor"
                    self.living[number] = rank = Rank(number, command.generation, command.instances)
                    self.launches[number] += 1
                    self._report(rank, messages.Spawned(number), messages.Hello("cpu", None))
            case hosts.Deliver():
                ranks = [self.living.get(number) for number in command.ranks]
                assert all(rank.generation == command.generation for rank in ranks if rank)
                self._deliver(ranks, command.order)
            case hosts.DumpStacks():
                for rank in filter(None, map(self.living.get, command.ranks)):
                    self._report(rank, messages.Stack("a stack"))
            case hosts.Trim():
                self.trimmed_at.append({e.tp_size for rank in self.living.values() for e in rank.instances})
            case hosts.End():
                for number in command.ranks:
                    self.kill(number)
                self.events.put_nowait(hosts.Ended(command.id, []))

    async def end_ranks(self, ranks, patience_s):
        self.living.clear()
        return []

    def kill(self, number, code=-signal.SIGKILL):
        if rank := self.living.pop(number, None):
            self._report(rank, messages.Exited(code))

    def pause(self, number, is_paused):
        if (rank := self.living.get(number)) and rank.is_paused != is_paused:
            rank.is_paused = is_paused
            self._report(rank, messages.Paused(is_paused))

    def _deliver(self, ranks, order):
        if isinstance(order, messages.RunStep):
            if order is self._last_step or not any(ranks):  # it is sent to each host of its instance
                return
            self._last_step, some = order, next(filter(None, ranks))
            (instance,) = (e for e in some.instances if order.node in e.nodes and some.number in e.ranks)
            ranks = [self.living.get(number) for number in instance.ranks]
            for rank in filter(None, ranks):
                assert rank.step is None, f"rank {rank.number} has the steps {rank.step} and {order.id}"
                rank.step = order.id
            self.steps_run[order.node] += order.method != messages.WARM_UP
            self._later(STEP_S, ranks, lambda: self._run_step(ranks, order))
            return
        for rank in filter(None, ranks):
            match order:
                case messages.Rendezvous():
                    self._later(0.01, ranks, lambda rank=rank: self._report(rank, messages.GroupsReady([])))
                case messages.Load():
                    loaded = messages.Loaded([("core", "count_batch")])
                    if self.unloadable & {rank.number, *(f"tp{each.tp_size}" for each in rank.instances)}:
                        loaded = messages.Failed(self.load_error, "out of memory", "a stack")
                    self._later(
                        self.load_s, [rank], lambda rank=rank, loaded=loaded: self._report(rank, loaded)
                    )
                case messages.TryDevice() if not rank.is_paused and not rank.is_stuck:
                    self._try_device(rank)
                case messages.FindRoom():
                    free = self.prepared.device_bytes[rank.number] - 2_500_000_000  # its weights, and more
                    self._report(rank, messages.FoundRoom(free))
                case messages.Release():
                    rank.releases.append(order.request)
                    self._read_releases(rank)

    def _try_device(self, rank):
        assert rank.step is None, f"rank {rank.number} is to try its device during the step {rank.step}"
        self.trials[rank.number] += 1
        self._report(rank, messages.TryingDevice(True))
        if deed := self.dead_devices.pop(rank.number, None):
            rank.is_stuck = True
            self._misbehave(rank, deed, None)
        else:
            self._report(rank, messages.TryingDevice(False))

    def _later(self, seconds, ranks, action):
        """As in a collective, it happens only if all of `ranks` are alive, and not while one is paused."""

        def check():
            if not all(rank and self.living.get(rank.number) is rank for rank in ranks):
                return
            if any(rank.is_paused or rank.is_stuck for rank in ranks):
                self._later(STEP_S, ranks, action)
            else:
                action()

        self._loop.call_later(seconds, check)

    def _run_step(self, ranks, order):
        is_warm_up, first = order.method == messages.WARM_UP, ranks[0]
        deeds = [] if is_warm_up else [values.unpack(args)["deed"] for _, args in order.calls]
        misdeeds = [(rank, self.broken.get(rank.number)) for rank in ranks if not is_warm_up]
        misdeeds += [(first, deed) for deed in deeds if order.node == "core" and deed != "refuse"]
        for rank, deed in misdeeds:
            if deed:
                self._misbehave(rank, deed, order.id)
                return
        for rank in ranks:
            outcomes = [messages.Value(b"")] if is_warm_up else []
            for (session, args), deed in zip(order.calls, deeds, strict=False):
                if deed == "refuse":
                    outcomes.append(messages.Refusal("no", None, 400, None))
                elif order.node == "tail":
                    outcomes.append(messages.Deferred() if rank is first else messages.Value(b""))
                else:
                    outcomes.append(self._count(rank, session, rank is first, **values.unpack(args)))
            holds_state = [order.node == "core" and session in rank.states for session, _ in order.calls]
            self._report(rank, messages.Done(order.id, outcomes, holds_state))
            rank.step = None
            self._read_releases(rank)
        if order.node == "tail" and deeds == [None]:
            done = messages.BackgroundDone(order.id, 0, messages.Value(values.pack(None)))
            self._later(STEP_S, [first], lambda: self._report(first, done))

    def _count(self, rank, session, is_first, deed, start, saves, holds):
        self.sizes[session] = holds
        rank.states[session] += 1
        tensor = None
        if saves == "by_handle" and is_first:
            tensor = values.Handle(new_name(rank.number), "float32", [2**20])
            self._later(STORE_S, [rank], lambda name=tensor.name: self._store(rank, name))
        return messages.Value(values.pack([start + rank.states[session], tensor]))

    def _store(self, rank, name):
        self.stored.add(name)
        self._report(rank, messages.Stored(name))

    def _misbehave(self, rank, deed, step):
        if deed == "raise":
            self._report(rank, messages.Failed("RuntimeError", "it went wrong", "a stack", step))
        elif deed != "hang":
            self.kill(rank.number, {"exit": 7, "oom_kill": -signal.SIGKILL}[deed])

    def _read_releases(self, rank):
        while rank.step is None and rank.releases:
            del rank.states[rank.releases.pop()]

    def _report(self, rank, *reports):
        for report in reports:
            self.events.put_nowait(messages.FromRank(rank.generation, rank.number, report))


class SimulatedLink:
    """Takes the place of `LeaderLink`. The one `SimulatedHost` runs the follower's ranks too."""

    object_access = None

    def __init__(self, host):
        self.events = asyncio.Queue()
        self.is_connected = False
        self._host = host
        self.connect()

    def connect(self):
        if not self.is_connected:
            self.is_connected = True
            self.events.put_nowait(FollowerJoined(hosts.Join(1, "", "127.0.0.1", self._host.prepared)))

    def disconnect(self):
        if self.is_connected:
            self.is_connected = False
            for rank in self._host.ranks[len(self._host.ranks) // 2 :]:
                self._host.living.pop(rank, None)
            self.events.put_nowait(HostLost(1, "has closed its connection"))

    def send(self, host, command):
        if self.is_connected:
            self._host.send(command)

    async def run(self, health):
        pass

    def silent_for(self, host):
        return 0

    def dismiss_all(self, shutdown):
        pass

    def close(self):
        pass


class Simulation(contextlib.AbstractContextManager):
    """A healthy server on one of `LAYOUTS`. Time passes only in `wait` and `wait_until`."""

    def __init__(self, layout, *, has_canary=True, timeout_s=None, hosts=1, device_bytes=(), **fields):
        defaults = {"step_timeout_s": STEP_TIMEOUT_S, "heartbeat_timeout_s": 10, "max_restarts": 3}
        self._file = {"model": "any", "node_groups": node_groups(layout), **defaults, **fields}

        def load():
            return (CountingWithCanary if has_canary else Counting)(DeploymentConfig(**self._file))

        self.loop = VirtualTimeLoop()
        self._errors = []
        self.loop.set_exception_handler(lambda _, context: self._errors.append(context))
        model, watcher = load(), ConfigWatcher(Path("/nonexistent"), str(self._file), load)
        self.host = SimulatedHost(model.config, hosts, self.loop, device_bytes)
        self.link = SimulatedLink(self.host) if hosts > 1 else None
        self._patches = contextlib.ExitStack()
        for name, double in {
            "conductor.conductor.on_daemon_thread": asyncio.to_thread,
            "conductor.edits.on_daemon_thread": asyncio.to_thread,
            "conductor.config_watcher.read_file": lambda _: str(self._file),
            "conductor.leader.LeaderLink": lambda *_: self.link,
            "storage.objects.ObjectFolder.has": lambda _, name: name not in self.host.removed,
        }.items():
            self._patches.enter_context(mock.patch(f"mstar.{name}", double))
        self.conductor = Conductor(model.config, model, self.host, self.link, timeout_s, watcher)
        self._running = self.loop.create_task(self.conductor.run())
        self.wait_until(lambda: self.status == "healthy")

    def __exit__(self, *_):
        try:
            self.conductor.stop()
            self.loop.run_until_complete(self._running)
            self.wait(0)
            assert not asyncio.all_tasks(self.loop)
        finally:
            self.loop.close()
            self._patches.close()

    @property
    def status(self):
        return self.conductor.health().status

    @property
    def restarts(self):
        return self.conductor.health().generation

    @property
    def has_exited(self):
        return self._running.done()

    @property
    def meshes(self):
        """The ranks of each replica that serves, by node."""
        meshes = {"core": [], "tail": []}
        for each in self.conductor.supervisor.domains:
            for instance in each.domain.instances if each.state == "serving" else ():
                meshes[instance.nodes[0]].append(instance.ranks)
        return meshes

    @property
    def edit_status(self):
        return self.conductor.watcher.status

    def edit(self, layout=None, **fields):
        """Change the deployment file, and wait until the server has noticed."""
        self._file = self._file | fields | ({"node_groups": node_groups(layout)} if layout else {})
        self.wait_until(lambda: self.conductor.watcher._text == str(self._file) or self.conductor.draining)
        self.wait(0)

    def submit(self, prompt="hello", *, stream=False, **params):
        """The ticket, or the refusal."""

        async def submit():
            job = await self.conductor.accept(Request("text", prompt, params))
            return self.conductor.scheduler.add(job, stream=stream)

        try:
            return self.loop.run_until_complete(submit())
        except Refused as refusal:
            return refusal

    def ask(self, prompt="hello", **params):
        """The status of a request that is sent once the server takes requests, or has failed."""
        self.wait_until(lambda: self.status in ("healthy", "degraded", "failed"))
        return self.outcome(self.submit(prompt, **params))

    def outcome(self, ticket):
        """Wait for its end. It is 200 only with the right answer."""
        if isinstance(ticket, Refused):
            return ticket.status
        self.wait_until(lambda: ticket.is_finished)
        if ticket.error:
            return ticket.error.status
        assert [int(each.data) for each in ticket.outputs] == [*range(1, ticket.accepted.cost + 1)]
        return 200

    def call(self, function, *args):
        """On the loop, as a signal handler or a route would."""
        self.loop.call_soon(function, *args)
        self.wait(0)

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds + 1e-6))
        assert not self._errors
        failure = self.conductor.failure
        assert not failure or "background task" not in failure.reason, failure

    def wait_until(self, condition, seconds=600):
        deadline = self.loop.now + seconds
        while not condition():
            assert self.loop.now < deadline, f"waited {seconds} s, with {self.conductor.health()}"
            self.wait(STEP_S / 2)
