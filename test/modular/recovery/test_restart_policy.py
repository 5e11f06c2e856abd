"""The restart policy by itself: faults, successes and the time in, decisions out."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from mstar.supervisor.fault import Fault, FaultKind
from mstar.supervisor.restart_policy import OPEN_FAULTS_TO_DOUBT, WINDOW_S, Evidence, RestartPolicy

CRASH = Fault(FaultKind.CRASHED, "rank 1 exited", [1])


def in_request(number, fingerprint=None, **fields):
    return Evidence(frozenset([number]), frozenset([fingerprint or str(number)]), True, **fields)


def test_failed_starts_back_off_and_then_are_retried_slowly():
    policy = RestartPolicy(8)
    decisions = [policy.record_fault(0, CRASH, Evidence(), was_serving=not count) for count in range(14)]
    assert [each.delay_s for each in decisions] == [0, 0.5, 1, 2, 4, 8, 16, 30, 60, 120, 240, 480, 900, 900]
    assert [each.is_spent for each in decisions] == [False] * 8 + [True] * 6


def test_the_budget_is_per_hour():
    policy = RestartPolicy(1)
    times = [0, WINDOW_S, 2 * WINDOW_S, 3 * WINDOW_S - 1]
    spent = [policy.record_fault(now, CRASH, Evidence(), was_serving=True).is_spent for now in times]
    assert spent == [False, False, False, True]


def test_starts_that_take_an_hour_to_fail_spend_it_too():
    policy = RestartPolicy(3)
    decisions = [
        policy.record_fault(hour * WINDOW_S, CRASH, Evidence(), was_serving=False) for hour in range(4)
    ]
    assert [each.is_spent for each in decisions] == [False, False, False, True]
    policy.record_serving()
    assert policy.charged(4 * WINDOW_S) == 0


def test_a_step_that_is_in_time_only_on_its_second_try_is_not_the_devices_fault():
    policy = RestartPolicy(1)
    policy.record_fault(
        0, Fault(FaultKind.STALLED, "", [1]), in_request(1, has_canary=True), was_serving=True
    )
    policy.record_success(1, {0, 1})
    assert policy.charged(0) == 0


def test_a_pause_of_the_leader_is_free():
    policy = RestartPolicy(1)
    policy.record_fault(0, Fault(FaultKind.LEADER_PAUSED, "paused", []), Evidence(), was_serving=True)
    assert policy.charged(0) == 0


def test_only_a_success_on_the_ranks_at_fault_ends_the_doubt():
    policy = RestartPolicy(5)
    for number in (1, 2):
        assert not policy.ranks_to_probe
        policy.record_fault(0, CRASH, in_request(number, has_canary=True), was_serving=True)
    policy.record_success(3, {0, 2})
    assert policy.ranks_to_probe == {1}
    policy.record_success(4, {0, 1})
    assert (policy.ranks_to_probe, policy.charged(0)) == (set(), 0)


def test_with_no_canary_faults_count_once_no_one_request_explains_them():
    policy = RestartPolicy(5)
    charged = []
    for number, fingerprint in enumerate("aab"):
        policy.record_fault(0, CRASH, in_request(number, fingerprint), was_serving=True)
        charged.append(policy.charged(0))
    assert charged == [0, 0, 3]


class OneDomain(RuleBasedStateMachine):
    """Drives the policy as the supervisor does, on a device that breaks and is mended at random."""

    @initialize(budget=st.integers(1, 4), has_canary=st.booleans())
    def start(self, budget, has_canary):
        self.policy, self.budget, self.has_canary = RestartPolicy(budget), budget, has_canary
        self.numbers = itertools.count()
        self.now = 0.0
        self.is_broken = self.was_ever_broken = False
        self.quick_restarts = 0  # since the device broke

    @rule(is_broken=st.booleans())
    def break_or_mend(self, is_broken):
        self.is_broken = is_broken
        self.was_ever_broken |= is_broken
        self.quick_restarts *= is_broken

    @precondition(lambda self: not self.policy.is_spent)
    @rule(
        is_bad=st.booleans(), kind=st.sampled_from([FaultKind.RAISED, FaultKind.CRASHED, FaultKind.STALLED])
    )
    def request(self, is_bad, kind):
        number = next(self.numbers)
        if is_bad or self.is_broken:
            self.fail(Fault(kind, "", [1]), in_request(number, has_canary=self.has_canary), was_serving=True)
        else:
            self.policy.record_success(number, {0, 1})

    @precondition(lambda self: self.policy.is_spent)
    @rule()
    def retry_slowly(self):
        self.restart()
        assert self.is_broken or not self.policy.is_spent

    def fail(self, fault, evidence, was_serving):
        decision = self.policy.record_fault(self.now, fault, evidence, was_serving=was_serving)
        self.now += min(decision.delay_s, 30)  # a run stays within the budget's hour
        if decision.is_spent:
            assert decision.delay_s >= 60
            assert self.was_ever_broken or not self.has_canary, "requests have ended a sound domain"
            return
        self.quick_restarts += self.is_broken
        assert self.quick_restarts <= max(self.budget, OPEN_FAULTS_TO_DOUBT)  # the canary needs a restart too
        self.restart()

    def restart(self):
        if self.policy.ranks_to_probe and self.is_broken:
            self.fail(CRASH, Evidence(has_canary=True), was_serving=False)
            return
        if self.policy.ranks_to_probe:
            self.policy.record_success(next(self.numbers), {0, 1})
        self.policy.record_serving()


TestOneDomain = OneDomain.TestCase
TestOneDomain.settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)
