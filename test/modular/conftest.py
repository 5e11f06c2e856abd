import signal

import pytest

from mstar.cli import main


@pytest.fixture
def mstar(capsys, monkeypatch):
    """Runs a command, and returns its exit code, output and errors."""

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("MSTAR_API_KEY", "MSTAR_CLUSTER_TOKEN", "LWS_GROUP_SIZE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code, *capsys.readouterr()

    return run
