"""The state machine of a failure domain. mstar/README.md draws it."""

from enum import StrEnum, auto


class State(StrEnum):
    WAITING_FOR_HOSTS = auto()
    STARTING = auto()  # launching, making groups, loading and warming up
    PROBING = auto()  # warm, and running a canary request before it takes any other
    SERVING = auto()
    PAUSED = auto()  # a rank is stopped by a signal, and may yet continue
    RETIRING = auto()  # another mesh is to take its place, and its requests are leaving
    DIAGNOSING = auto()  # something failed, and the first cause is being found
    STOPPING = auto()  # its ranks are being killed
    BACKING_OFF = auto()
    SPENT = auto()  # out of restarts, and tried again only slowly
    RETIRED = auto()


TRANSITIONS: dict[State, set[State]] = {
    State.WAITING_FOR_HOSTS: {State.STARTING, State.STOPPING, State.SPENT, State.RETIRED},
    State.STARTING: {State.PROBING, State.SERVING, State.DIAGNOSING, State.STOPPING},
    State.PROBING: {State.SERVING, State.DIAGNOSING, State.STOPPING},
    State.SERVING: {State.PAUSED, State.RETIRING, State.DIAGNOSING},
    State.PAUSED: {State.SERVING, State.DIAGNOSING},
    State.RETIRING: {State.STOPPING, State.DIAGNOSING},
    State.DIAGNOSING: {State.STOPPING},
    State.STOPPING: {State.BACKING_OFF, State.SPENT, State.RETIRED},
    State.BACKING_OFF: {State.WAITING_FOR_HOSTS, State.RETIRED},
    State.SPENT: {State.WAITING_FOR_HOSTS, State.STOPPING, State.RETIRED},
    State.RETIRED: set(),
}
