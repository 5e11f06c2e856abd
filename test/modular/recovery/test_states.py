"""The state machine of a domain, against its diagram in the docs."""

import re

from mstar.supervisor.states import TRANSITIONS
from test.support.server import ROOT


def test_the_diagram_draws_exactly_the_transitions():
    drawn = re.findall(r"^    (\w+) --> (\w+)", (ROOT / "mstar/README.md").read_text(), re.MULTILINE)
    assert set(drawn) == {(state, after) for state, afters in TRANSITIONS.items() for after in afters}
