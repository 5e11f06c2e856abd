"""A pytest plugin that writes down each test as it goes, so that a crash or a hang loses nothing earlier."""

import faulthandler
import json
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

import pytest

VARIABLE = "MSTAR_TEST_JOURNAL"


@dataclass
class Entry:
    """A test. Its result is "unfinished", "passed", "skipped" or "failed"."""

    name: str
    result: str = "unfinished"
    seconds: float = 0
    cause: str = ""
    detail: str = ""
    figures: dict = field(default_factory=dict)


def read(path):
    """The last word on each test. A line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list({fields["name"]: Entry(**fields) for fields in map(json.loads, lines)}.values())


class Journal:
    def __init__(self, path):
        self._path, self._entry = path, None

    @pytest.fixture
    def record_property(self):
        """In place of pytest's, which keeps a figure to itself until the test has ended."""

        def record(name, value):
            self._entry.figures[str(name)] = value
            self._write()

        return record

    def pytest_collectreport(self, report):
        if not report.passed:
            self._entry = Entry("collection")
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid):
        self._entry = Entry(nodeid.partition("::")[2])
        self._write()

    def pytest_runtest_logreport(self, report):
        entry = self._entry
        entry.seconds += getattr(report, "duration", 0)
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            summary = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
            entry.result, entry.cause = "failed", entry.cause or summary
            entry.detail += f"{report.longreprtext}\n"
        elif report.skipped:
            entry.result = "skipped"
            entry.cause = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        elif report.when == "teardown" and entry.result == "unfinished":
            entry.result = "passed"
        self._write()

    def _write(self):
        with self._path.open("a") as file:
            print(json.dumps(vars(self._entry), default=str), file=file)


def pytest_configure(config):
    config.pluginmanager.register(Journal(Path(os.environ[VARIABLE])))
    # Says where a stopped stage was, even from inside a C call.
    faulthandler.register(signal.SIGTERM, chain=True)
