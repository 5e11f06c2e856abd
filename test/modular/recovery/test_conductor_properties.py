"""Random requests, faults, cancels and drains, on the real conductor with simulated ranks.

The simulation itself checks that no rank has two steps, and `Ticket` that no request ends twice.
"""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mstar.models import Refused
from mstar.supervisor.states import State
from test.support.simulation import LAYOUTS, Simulation
from test.support.sized import GB

SEEDED = settings(max_examples=60, stateful_step_count=30, derandomize=True, deadline=None, database=None)
DEEDS = st.sampled_from(["exit", "oom_kill", "raise", "hang"])
RANKS = st.integers(0, 3)
CRASHES_PER_BAD_REQUEST = 3
MOST_DOMAINS = 4


class Clients(RuleBasedStateMachine):
    server = None
    edits = 0

    @initialize(
        layout=st.sampled_from(list(LAYOUTS)),
        has_canary=st.booleans(),
        max_restarts=st.integers(1, 3),
        running=st.sampled_from([1, 2, 8]),
        timeout_s=st.sampled_from([None, None, 5]),
        hosts=st.sampled_from([1, 2]),
        memory=st.sampled_from([None, 16 * GB]),
    )
    def start(self, layout, has_canary, max_restarts, running, timeout_s, hosts, memory):
        self.server = Simulation(
            layout,
            has_canary=has_canary,
            timeout_s=timeout_s,
            hosts=1 if layout == "tail_apart" else hosts,
            max_restarts=max_restarts,
            max_concurrent_requests=running,
            max_queued_requests=4,
            device_memory=memory,
        )
        self.tickets = []
        if not has_canary:  # then a request that has succeeded takes its place
            self.submit("known to be good")
            self.server.outcome(self.tickets[0])

    @property
    def domains(self):
        return self.server.conductor.supervisor.domains

    def submit(self, prompt, **params):
        if not isinstance(ticket := self.server.submit(prompt, **params), Refused):
            self.tickets.append(ticket)

    @rule(
        prompt=st.sampled_from("abc"),
        steps=st.sampled_from([1, 3, 30]),
        stream=st.booleans(),
        method=st.sampled_from(["count", "count_batch"]),
        saves=st.sampled_from([None, "inline", "by_handle"]),
        idles_s=st.sampled_from([0, 0, 0.05]),
        holds=st.sampled_from([0, 4, 9]),
        copies=st.integers(1, 3),
    )
    def good_request(self, prompt, copies, **params):
        for _ in range(copies):
            self.submit(prompt, **params)

    @rule(
        prompt=st.sampled_from("ab"),
        deed=DEEDS | st.just("refuse"),
        steps=st.sampled_from([1, 3]),
        saves=st.sampled_from([None, "inline", "by_handle"]),
        stream=st.booleans(),
        method=st.sampled_from(["count", "count_batch"]),
        copies=st.integers(1, 3),
    )
    def bad_request(self, prompt, copies, **params):
        for _ in range(copies):
            self.submit(prompt, **params)

    @rule(seconds=st.sampled_from([0, 0.03, 0.1, 0.25, 1, 4]))
    def wait(self, seconds):
        self.server.wait(seconds)

    @rule(index=st.integers(0, 8))
    def cancel(self, index):
        if unfinished := [each for each in self.tickets if not each.is_finished]:
            unfinished[index % len(unfinished)].close()

    @rule(layout=st.sampled_from(list(LAYOUTS)))
    def edit(self, layout):
        self.edits += 1
        self.server.edit(layout)

    @precondition(lambda self: len(self.tickets) > 12)
    @rule()
    def drain(self):
        self.server.call(self.server.conductor.drain)

    @invariant()
    def the_queue_has_just_the_unfinished_requests(self):
        assert set(self.server.conductor.scheduler.queue) == {t for t in self.tickets if not t.is_finished}

    @invariant()
    def health_does_not_lie(self):
        server = self.server
        server.wait(0)
        living = server.host.living
        whole = [
            each for rank in living.values() for each in rank.instances if living.keys() >= {*each.ranks}
        ]
        if server.status == "healthy":
            assert living.keys() >= set(range(server.conductor.config.world_size))
        if server.status in ("healthy", "degraded"):
            assert {node for each in whole for node in each.nodes} == {"core", "tail"}

    @invariant()
    def the_ranks_hold_no_more_than_their_memory(self):
        """Apart from what they have been told to release, which they do before their next step."""
        sizes = self.server.host.sizes
        for rank in self.server.host.living.values() if self.server.conductor.config.device_memory else ():
            for core in (each for each in rank.instances if "core" in each.nodes):
                held = sum(sizes[each] for each in rank.states if each not in rank.releases) / core.sp_size
                assert 4 / core.tp_size + held <= 16

    def teardown(self):
        if not self.server:
            return
        with self.server as server:
            if server.link:
                server.link.connect()
            statuses = [server.outcome(ticket) for ticket in self.tickets]
            living = server.host.living.values()

            def is_at_rest():
                states = {each.state for each in self.domains if each.domain.instances}
                is_changing = server.conductor.supervisor.is_changing_mesh
                return (
                    states <= {State.SERVING, State.SPENT}
                    and not is_changing
                    and all(r.step is None for r in living)
                )

            server.wait_until(lambda: server.has_exited or is_at_rest())
            assert not any(rank.states for rank in living)
            counts = server.conductor.registry.collect()
            ended = [
                s.value for each in counts for s in each.samples if s.name == "mstar_request_seconds_count"
            ]
            assert sum(ended) == len(self.tickets)
            self.check(statuses)


class SoundDevices(Clients):
    def check(self, statuses):
        assert not self.server.conductor.failure
        assert not any(each.policy.charged(self.server.loop.now) for each in self.domains)
        bad = {
            t.accepted.fingerprint
            for t in self.tickets
            if t.request.params.get("deed") not in (None, "refuse")
        }
        # Copies that were sent to several domains at once crash them all.
        most = len(bad) * (CRASHES_PER_BAD_REQUEST + MOST_DOMAINS - 1) + self.edits * MOST_DOMAINS
        assert self.server.restarts <= most
        self.server.wait_until(
            lambda: self.server.has_exited or self.server.edit_status.state != "applying", 1
        )
        for ticket, status in zip(self.tickets, statuses, strict=True):
            if not ticket.request.params.get("deed") and status != 200:
                assert ticket.error.retry or status in (499, 504), ticket.error.message
                assert bad or ticket.error.code in ("cancelled", "timeout", "draining")
                assert ticket.request.params.get("saves") != "inline" or ticket.error.code != "interrupted"


class FaultyDevices(Clients):
    def __init__(self):
        super().__init__()
        self.touched = set()

    @rule(rank=RANKS)
    def kill(self, rank):
        self.touched.add(rank)
        self.server.host.kill(rank)

    @rule(rank=RANKS, is_paused=st.booleans())
    def pause(self, rank, is_paused):
        self.touched.add(rank)
        self.server.host.pause(rank, is_paused)

    @rule(rank=RANKS, deed=DEEDS | st.none())
    def break_or_mend_device(self, rank, deed):
        self.touched.add(rank)
        self.server.host.broken[rank] = deed

    @rule(what=RANKS | st.sampled_from(["tp1", "tp2"]))
    def toggle_failing_load(self, what):
        self.touched |= {what} if isinstance(what, int) else set(range(5))
        self.server.host.unloadable ^= {what}

    @precondition(lambda self: self.server and self.server.link)
    @rule(is_there=st.booleans())
    def lose_or_regain_host(self, is_there):
        self.touched |= {1, 2, 3}
        self.server.link.connect() if is_there else self.server.link.disconnect()

    @rule()
    def stall_background_work(self):
        self.submit("stalls", in_background="hang")

    def check(self, statuses):
        server = self.server
        for each in self.domains if not self.edits else ():
            is_spared = each.domain in server.conductor.cluster.placement.domains and self.touched.isdisjoint(
                each.domain.ranks
            )
            if is_spared and not any({"deed", "in_background"} & {*t.request.params} for t in self.tickets):
                assert server.host.launches[each.domain.ranks[0]] == 1
            if is_spared and not any("in_background" in t.request.params for t in self.tickets):
                assert not each.policy.is_spent
        # With no more requests, restarts die down to the slow retries.
        before = server.restarts
        server.wait(30)
        assert server.restarts - before <= MOST_DOMAINS * 5


TestSoundDevices = SoundDevices.TestCase
TestFaultyDevices = FaultyDevices.TestCase
TestSoundDevices.settings = TestFaultyDevices.settings = SEEDED
