"""`Turn`: how a stage asks the runner for the GPU to itself, and is given it."""

import os
from pathlib import Path

from test.support.server import wait_until

VARIABLE = "MSTAR_TEST_TURN"
WAIT_S = 3600  # the runner's deadline comes first


class Turn:
    def __init__(self, stem):
        self.stem = stem
        self._asked, self._given = Path(f"{stem}.asked"), Path(f"{stem}.given")

    @property
    def is_wanted(self):
        return self._asked.exists() and not self._given.exists()

    def give(self):
        self._given.touch()

    def take(self):
        self._asked.touch()
        wait_until(self._given.exists, "the other stages to end", WAIT_S)


def wait_until_alone():
    """From its return until this stage ends, every other stage has ended or is idle in this call."""
    if stem := os.environ.get(VARIABLE):  # plain pytest has no stages
        Turn(stem).take()
