"""The Markdown files, and their blocks of code."""

import re

from test.support.server import ROOT

FENCE = re.compile(r"(<!-- not run[^\n]*\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def pages():
    nested = (
        each
        for folder in ("docs", "mstar", "test", "benchmarks", "docker", "demo")
        for each in (ROOT / folder).rglob("*.md")
    )
    return sorted([*ROOT.glob("*.md"), *nested])


def blocks(page):
    """Yield each one's language, its code, and whether a test may run it."""
    for mark, language, code in FENCE.findall(page.read_text()):
        yield language, code, not mark
