"""The queue by itself: its order, its bound, and that nothing starves."""

import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mstar.refusal import Refused
from mstar.scheduler.queue import RequestQueue
from test.support.tickets import ticket_of


def test_an_image_overtakes_a_video_but_not_another_image():
    queue = RequestQueue(1, 10)
    for number, cost in enumerate([1, 100, 50, 2, 1]):
        queue.add(ticket_of(number, cost))
    assert [each.number for each in queue] == [0, 3, 4, 1, 2]


def test_direct_requests_overtake_stored_jobs_until_those_have_waited_their_own_cost():
    queue, stored = RequestQueue(1, 10), ticket_of(0, 10)
    stored.is_stored = True
    queue.add(stored)
    for number in range(1, 6):
        queue.add(ticket_of(number, 4))
    assert [each.number for each in queue] == [1, 2, 3, 0, 4, 5]


def test_direct_videos_do_not_use_up_what_a_stored_job_lets_by_of_images():
    queue, stored = RequestQueue(1, 10), ticket_of(0, 100)
    stored.is_stored = True
    queue.add(stored)
    for number in (1, 2):
        queue.add(abandoned := ticket_of(number, 100))
        queue.remove(abandoned)
    queue.add(ticket_of(3, 1))
    assert [each.number for each in queue] == [3, 0]


class Queue(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.queue = RequestQueue(2, 4)
        self.numbers = itertools.count()
        self.let_by = {}  # for each ticket, the younger ones that have ever been ahead of it

    @rule(cost=st.sampled_from([1, 1, 5, 10, 12, 100]))
    def add(self, cost):
        ticket = ticket_of(next(self.numbers), cost)
        if len(self.let_by) == 6:
            with pytest.raises(Refused, match="max_queued_requests is 4"):
                self.queue.add(ticket)
            return
        self.queue.add(ticket)
        order = list(self.queue)
        self.let_by[ticket] = []
        for overtaken in order[order.index(ticket) + 1 :]:
            self.let_by[overtaken].append(ticket)

    @precondition(lambda self: self.let_by)
    @rule(index=st.integers(0, 5))
    def finish(self, index):
        ticket = list(self.queue)[index % len(self.queue)]
        self.queue.remove(ticket)
        del self.let_by[ticket]

    @invariant()
    def it_holds_each_ticket_once_in_the_order_of_their_positions(self):
        assert list(self.queue) == sorted(self.let_by, key=lambda ticket: ticket.position)

    @invariant()
    def overtaking_at_most_doubles_a_wait(self):
        for ticket, younger in self.let_by.items():
            assert all(10 * each.accepted.cost <= ticket.accepted.cost for each in younger)
            assert sum(each.accepted.cost for each in younger) <= ticket.accepted.cost


TestQueue = Queue.TestCase
TestQueue.settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_priority_comes_before_cost_and_age():
    queue = RequestQueue(1, 10)
    for number, (cost, priority) in enumerate([(100, 0), (1, 5), (100, 0), (100, -1), (1, 0)]):
        queue.add(ticket_of(number, cost, priority))
    assert [each.number for each in queue] == [3, 4, 0, 2, 1]
