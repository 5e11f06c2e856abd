"""The dispatcher by itself, on replicas that overlap."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mstar.scheduler.dispatcher import Dispatcher, PendingCall, Stage
from mstar.scheduler.routing import Binding, Replica
from test.support.tickets import ticket_of

WIDE, LEFT, RIGHT, APART = REPLICAS = [
    Replica("dit", 0, (0, 1, 2), 0),
    Replica("vae", 0, (0,), 0),
    Replica("vae", 1, (2,), 0),
    Replica("dit", 1, (3, 4), 1),
]


def call_of(number, replica, method="step"):
    return PendingCall(ticket_of(number), number, Stage(0, 0), Binding(replica), method, b"")


def sent(dispatcher):
    return [[call.session for call in step.calls] for step in dispatcher.take_steps()]


def test_a_wide_call_is_not_starved_by_younger_narrow_ones():
    dispatcher = Dispatcher()
    dispatcher.submit(call_of(0, LEFT))
    (running,) = dispatcher.take_steps()
    for number, replica in enumerate([WIDE, RIGHT, APART], start=1):
        dispatcher.submit(call_of(number, replica))
    assert sent(dispatcher) == [[3]]
    dispatcher.finish(running.id)
    assert sent(dispatcher) == [[1]]


def test_a_hold_keeps_the_ranks_for_the_next_call_unless_an_older_one_waits():
    dispatcher = Dispatcher()
    dispatcher.hold(1, WIDE.ranks)
    dispatcher.submit(call_of(2, WIDE))
    assert sent(dispatcher) == []
    dispatcher.submit(call_of(0, LEFT))
    dispatcher.submit(call_of(1, WIDE))
    assert sent(dispatcher) == [[0]]


def test_a_newcomer_gets_its_turn_before_a_running_batch():
    dispatcher = Dispatcher()
    dispatcher.batched.add(("dit", "decode"))
    for number, method in enumerate(["decode", "decode", "prefill"]):
        dispatcher.submit(call_of(number, WIDE, method))
    (prefill,) = dispatcher.take_steps()
    dispatcher.finish(prefill.id)
    assert (prefill.name, sent(dispatcher)) == ("dit.prefill", [[0, 1]])


class Dispatching(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dispatcher = Dispatcher()
        self.dispatcher.batched.add(("dit", "decode"))
        self.numbers = itertools.count()
        self.waiting, self.running, self.holds = [], [], {}

    @rule(replica=st.sampled_from(REPLICAS), method=st.sampled_from(["step", "decode"]))
    def submit(self, replica, method):
        self.waiting.append(call_of(next(self.numbers), replica, method))
        self.dispatcher.submit(self.waiting[-1])

    @precondition(lambda self: self.waiting)
    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        self.dispatcher.withdraw(self.waiting.pop(index % len(self.waiting)))

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, 9), holds=st.booleans())
    def finish(self, index, holds):
        step = self.running.pop(index % len(self.running))
        self.dispatcher.finish(step.id)
        if holds:
            self.holds[step.calls[0].session] = step.replica.ranks
            self.dispatcher.hold(step.calls[0].session, step.replica.ranks)

    @rule()
    def release_holds(self):
        while self.holds:
            self.dispatcher.release(self.holds.popitem()[0])

    @rule(domain=st.integers(0, 1))
    def fail(self, domain):
        self.dispatcher.drop_domain(domain)
        self.waiting = [call for call in self.waiting if call.replica.domain != domain]
        self.running = [step for step in self.running if step.replica.domain != domain]

    @invariant()
    def no_rank_has_two_steps_and_no_call_is_sent_twice(self):
        for step in self.dispatcher.take_steps():
            taken = [*self.holds.values(), *(each.replica.ranks for each in self.running)]
            assert all(set(ranks).isdisjoint(step.replica.ranks) for ranks in taken)
            assert len({(call.replica, call.method) for call in step.calls}) == 1
            assert len(step.calls) == 1 or step.name == "dit.decode"
            for call in step.calls:
                self.waiting.remove(call)
            self.running.append(step)

    def teardown(self):
        self.release_holds()
        self.no_rank_has_two_steps_and_no_call_is_sent_twice()
        while self.running:
            self.finish(0, holds=False)
            self.no_rank_has_two_steps_and_no_call_is_sent_twice()
        assert not self.waiting


TestDispatching = Dispatching.TestCase
TestDispatching.settings = settings(max_examples=80, derandomize=True, deadline=None, database=None)
