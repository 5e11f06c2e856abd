"""What the restart policy is told of the requests that a fault has hit."""

from collections.abc import Iterable

from mstar.scheduler.dispatcher import PendingCall
from mstar.scheduler.session import MeshSession
from mstar.supervisor.restart_policy import Evidence


def gather_evidence(
    domain: int, calls: Iterable[PendingCall], sessions: Iterable[MeshSession], *, has_canary: bool
) -> Evidence:
    """`calls` are those that were running on the ranks at fault."""
    suspects = {call.ticket for call in calls}
    sharing = {each.ticket for each in sessions if any(used.domain == domain for used in each.replicas_used)}
    return Evidence(
        frozenset(ticket.number for ticket in suspects),
        frozenset(ticket.accepted.fingerprint for ticket in suspects),
        was_alone=len(suspects | sharing) == 1,
        is_abandoned=all(ticket.is_finished for ticket in suspects),
        has_canary=has_canary,
    )
