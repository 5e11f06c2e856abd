"""How many seconds of work the queue holds, for an autoscaler. Pure."""

from collections.abc import Collection

from mstar.scheduler.ticket import Ticket

KEPT_WEIGHT = 0.9  # of the earlier requests, each time that one succeeds


class Forecast:
    """A model gives costs in a unit of its own. This learns from recent requests what that is in seconds."""

    def __init__(self) -> None:
        self._seconds = self._cost = self._requests = 0.0

    def learn_from(self, done: Ticket) -> None:
        self._seconds = KEPT_WEIGHT * self._seconds + done.work.seconds
        self._cost = KEPT_WEIGHT * self._cost + done.accepted.cost * (1 - done.progress_elsewhere)
        self._requests = KEPT_WEIGHT * self._requests + 1

    def seconds_for(self, tickets: Collection[Ticket], backlog: int) -> float:
        """For one replica. The `backlog`, of jobs in the store, counts at the usual cost."""
        seconds, cost = self._seconds, self._cost
        usual_cost = (
            cost / self._requests
            if cost
            else sum(each.accepted.cost for each in tickets) / (len(tickets) or 1)
        )
        if not cost:  # a first video takes minutes, which is when an autoscaler is needed most
            begun = [each for each in tickets if each.work.steps]
            seconds = sum(each.work.seconds for each in begun)
            cost = sum(
                each.accepted.cost * (max(0, each.progress - each.progress_elsewhere) or 1) for each in begun
            )
        left = sum(each.accepted.cost * max(0, 1 - each.progress) for each in tickets) + backlog * usual_cost
        return left * seconds / cost if cost else 0.0
