"""Whose fault an error is, which decides what becomes of the job that met it. Pure."""

import enum

from mstar.models import Refused


class Blame(enum.Enum):
    JOB = enum.auto()  # it fails. With any other blame it goes back to the store
    SHUTDOWN = enum.auto()
    MISMATCH = enum.auto()  # this server's mesh or settings do not suit this job, and may suit others
    DISK = enum.auto()
    # The plan has admitted it, so another program holds some, or it leaks. A canary is too small to tell.
    MEMORY = enum.auto()
    UNKNOWN = enum.auto()  # as when the model's flow raises. A canary decides


BY_CODE = {
    "draining": Blame.SHUTDOWN,
    "stopped": Blame.SHUTDOWN,
    "insufficient_memory": Blame.MISMATCH,
    "node_not_placed": Blame.MISMATCH,
    "not_ready": Blame.MISMATCH,
    "not_restorable": Blame.MISMATCH,
    "out_of_memory": Blame.MEMORY,
    "input_lost": Blame.JOB,  # no server can mend that
    "servers_lost": Blame.JOB,
    "step_failed": Blame.JOB,  # the scheduler has cleared the ranks with a canary
    "timeout": Blame.JOB,
}


def blame_for(error: Refused) -> Blame:
    if error.code in BY_CODE:
        return BY_CODE[error.code]
    if error.status == 507:
        return Blame.DISK
    has_crashed_ranks_alone = (error.status, error.code) == (500, "hit_twice")
    return Blame.JOB if error.status < 500 or has_crashed_ranks_alone else Blame.UNKNOWN
