"""The real conductor on simulated ranks and in virtual time: no process, no socket and no waiting.

A request's `deed` is what its first rank does at the last `core` step: "exit", "oom_kill", "raise" or "hang".
"""

import asyncio
import contextlib
import selectors
import signal
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

from mstar.cluster.clock import Clock
from mstar.conductor.conductor import Conductor
from mstar.config import DeploymentConfig
from mstar.mesh import Placement
from mstar.models import Model, Output, Refused, Request
from mstar.protocol import hosts, values
from mstar.protocol import ranks as messages

STEP_S = 0.1
LOAD_S = 1.0
STEP_TIMEOUT_S = 3
LAYOUTS = {
    "one": [("core", [0, 1], 2), ("tail", [0], 1)],
    "two": [("core", [0, 1, 2, 3], 2), ("tail", [0, 2], 1)],
    "four": [("core", [0, 1, 2, 3], 1), ("tail", [0, 1, 2, 3], 1)],
    "tail_apart": [("core", [0, 1, 2, 3], 2), ("tail", [4], 1)],
    "tail_shared": [("core", [0, 1, 2, 3], 2), ("tail", [0], 1)],
    "joined": [("core", [0, 1, 2, 3], 2), ("tail", [1, 2], 2)],
}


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


class Counting(Model):
    """`core` counts a request's steps in its state, so a state that was lost in silence shows."""

    nodes = {"core": "", "tail": ""}  # noqa: RUF012

    def accept(self, request):
        return request

    def cost(self, job):
        return job.params.get("steps", 1)

    async def run(self, session, job):
        steps = job.params.get("steps", 1)
        for index in range(steps):
            deed = job.params.get("deed") if index == steps - 1 else None
            count = await session.call("core", job.params.get("method", "count"), deed=deed)
            session.emit(Output("text", str(count).encode()))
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
    step: int | None = None
    is_paused: bool = False
    states: Counter = field(default_factory=Counter)  # steps counted, by session
    releases: list = field(default_factory=list)  # read once the step is over


class SimulatedHost:
    """Takes the place of `LocalHost`. The ranks in `broken` warm up, and then do that deed in every step."""

    index, host_count, address = 0, 1, "127.0.0.1"

    def __init__(self, config, loop):
        self.placement = Placement.of(config)
        self.ranks = list(range(config.world_size))
        self.clock = Clock(loop.time)
        self.events = asyncio.Queue()
        self.prepared = hosts.Prepared("simulated", "cpu", None, {})
        self.living = {}
        self.broken = {}
        self.launches = Counter()  # by rank
        self._loop = loop

    async def run(self):
        self.events.put_nowait(self.prepared)
        ticks = 0
        while True:
            await asyncio.sleep(2)
            ticks += 1
            for rank in self.living.values():
                if not rank.is_paused:
                    self._report(rank, messages.Heartbeat(ticks))

    def send(self, command):
        match command:
            case hosts.Launch():
                for number in command.ranks:
                    assert number not in self.living, f"rank {number} was launched beside its predecessor"
                    self.living[number] = rank = Rank(number, command.generation)
                    self.launches[number] += 1
                    self._report(rank, messages.Spawned(number), messages.Hello("cpu", None))
            case hosts.Deliver():
                ranks = [self.living.get(number) for number in command.ranks]
                assert all(rank.generation == command.generation for rank in ranks if rank)
                self._deliver(ranks, command.order)
            case hosts.DumpStacks():
                for rank in filter(None, map(self.living.get, command.ranks)):
                    self._report(rank, messages.Stack("a stack"))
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
            for rank in filter(None, ranks):
                assert rank.step is None, f"rank {rank.number} has the steps {rank.step} and {order.id}"
                rank.step = order.id
            self._later(STEP_S, ranks, lambda: self._run_step(ranks, order))
            return
        for rank in filter(None, ranks):
            match order:
                case messages.Rendezvous():
                    self._later(0.01, ranks, lambda rank=rank: self._report(rank, messages.GroupsReady([])))
                case messages.Load():
                    loaded = messages.Loaded([("core", "count_batch")])
                    self._later(LOAD_S, [rank], lambda rank=rank, loaded=loaded: self._report(rank, loaded))
                case messages.Release():
                    rank.releases.append(order.request)
                    self._read_releases(rank)

    def _later(self, seconds, ranks, action):
        """As in a collective, it happens only if all of `ranks` are alive, and not while one is paused."""

        def check():
            if not all(rank and self.living.get(rank.number) is rank for rank in ranks):
                return
            if any(rank.is_paused for rank in ranks):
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
            for (session, _), deed in zip(order.calls, deeds, strict=False):
                if deed == "refuse":
                    outcomes.append(messages.Refusal("no", None, 400, None))
                elif order.node == "tail":
                    outcomes.append(messages.Deferred() if rank is first else messages.Value(b""))
                else:
                    rank.states[session] += 1
                    outcomes.append(messages.Value(values.pack(rank.states[session])))
            holds_state = [order.node == "core" and session in rank.states for session, _ in order.calls]
            self._report(rank, messages.Done(order.id, outcomes, holds_state))
            rank.step = None
            self._read_releases(rank)
        if order.node == "tail" and deeds == [None]:
            done = messages.BackgroundDone(order.id, 0, messages.Value(values.pack(None)))
            self._later(STEP_S, [first], lambda: self._report(first, done))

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


class Simulation(contextlib.AbstractContextManager):
    """A healthy server on one of `LAYOUTS`. Time passes only in `wait` and `wait_until`."""

    def __init__(self, layout, *, has_canary=True, timeout_s=None, **fields):
        entries = [
            {"node_names": [node], "ranks": ranks, "tp_size": tp} for node, ranks, tp in LAYOUTS[layout]
        ]
        defaults = {"step_timeout_s": STEP_TIMEOUT_S, "heartbeat_timeout_s": 10, "max_restarts": 3}
        config = DeploymentConfig(model="any", node_groups=entries, **defaults | fields)
        self.loop = VirtualTimeLoop()
        self._errors = []
        self.loop.set_exception_handler(lambda _, context: self._errors.append(context))
        self.host = SimulatedHost(config, self.loop)
        model = (CountingWithCanary if has_canary else Counting)(config)
        self.conductor = Conductor(config, model, self.host, request_timeout_s=timeout_s)
        with mock.patch("mstar.conductor.conductor.on_daemon_thread", asyncio.to_thread):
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

    @property
    def status(self):
        return self.conductor.health().status

    @property
    def restarts(self):
        return self.conductor.health().generation

    @property
    def has_exited(self):
        return self._running.done()

    def submit(self, prompt="hello", *, stream=False, **params):
        """The ticket, or the refusal."""
        try:
            request = Request("text", prompt, params)
            return self.loop.run_until_complete(self.conductor.submit(request, stream=stream))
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
        assert [int(each.data) for each in ticket.outputs] == [*range(1, ticket.job.cost + 1)]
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
