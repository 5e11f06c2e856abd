"""Without their weights, the real-weights tests skip on a developer's machine and fail in CI."""

import os
import shutil
import subprocess

import pytest

from test.support import llama
from test.support.server import ROOT


@pytest.mark.parametrize(
    ("variables", "outcome"),
    [
        ({}, pytest.skip.Exception),
        ({"CI": ""}, pytest.skip.Exception),
        ({"CI": "true"}, pytest.fail.Exception),
    ],
)
def test_missing_weights_fail_only_in_ci(monkeypatch, variables, outcome):
    monkeypatch.setattr(llama, "_fetch_smollm2", lambda: OSError("no network"))
    monkeypatch.delenv("CI", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # Both are caught, since a skip that got out would hide the failure of this test.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no network") as caught:
        llama.smollm2_folder()
    assert caught.type is outcome


def test_the_ci_script_exports_ci(tmp_path):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    for name in ("bin/make", "bin/chromium", "bin/ip", "bin/apt-get", "docker/check"):
        stub = tmp_path / name
        stub.parent.mkdir(exist_ok=True)
        stub.write_text('#!/bin/sh\necho "$1 CI=$CI"\n')
        stub.chmod(0o755)
    env = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run([tmp_path / ".ci/run"], env=env, capture_output=True, text=True, timeout=30)
    assert "test CI=true" in result.stdout.splitlines(), result.stderr
