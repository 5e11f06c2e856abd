"""A 2x2 mesh starts with each strategy, with every rank on one device."""

import json

import pytest

from test.support.server import run_mstar


@pytest.mark.parametrize("strategy", ["two_pass", "mixed"])
def test_2x2_starts_and_sums_rightly(flags, device, strategy):
    result = run_mstar("check", "cosmos3_tiny_tp2_sp2", "--json", "--group-strategy", strategy, *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["device"], report["strategy"]) == (device, strategy)
    assert [(group["ok"], group["transport"]) for group in report["groups"]] == [(True, "torch")] * 4
