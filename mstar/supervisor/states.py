"""The state machine of a failure domain. docs/architecture.md draws it."""

from enum import StrEnum, auto


class State(StrEnum):
    WAITING_FOR_HOSTS = auto()
    STARTING = auto()  # launching, making groups, loading and warming up
    PROBING = auto()  # warm, and running a canary request before it takes any other
    SERVING = auto()
    PAUSED = auto()  # a rank is stopped by a signal, and may yet continue
    DIAGNOSING = auto()  # something failed, and the first cause is being found
    STOPPING = auto()  # its ranks are being killed
    BACKING_OFF = auto()
    SPENT = auto()  # out of restarts, and tried again only slowly


TRANSITIONS: dict[State, set[State]] = {
    State.WAITING_FOR_HOSTS: {State.STARTING, State.SPENT},
    State.STARTING: {State.PROBING, State.SERVING, State.DIAGNOSING},
    State.PROBING: {State.SERVING, State.DIAGNOSING},
    State.SERVING: {State.PAUSED, State.DIAGNOSING},
    State.PAUSED: {State.SERVING, State.DIAGNOSING},
    State.DIAGNOSING: {State.STOPPING},
    State.STOPPING: {State.BACKING_OFF, State.SPENT},
    State.BACKING_OFF: {State.WAITING_FOR_HOSTS},
    State.SPENT: {State.WAITING_FOR_HOSTS, State.STOPPING},
}
