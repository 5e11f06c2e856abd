"""Tickets for tests of the scheduler's parts."""

import asyncio

from mstar.models import Request
from mstar.scheduler.ticket import Accepted, Ticket


def ticket_of(number, cost=1, priority=0):
    job = Accepted(None, Request("text", str(number), priority=priority), None, cost, str(number))
    return Ticket(number, job, False, 0.0, asyncio.Queue(), position=number)
