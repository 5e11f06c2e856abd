"""What a host finds out about its accelerators, and says, before any rank starts. The GPUs are doubles."""

import pytest

from mstar.protocol.template import HostSetup
from mstar.worker.prepare import prepare_host
from test.support import fake_gpus
from test.support.fake_gpus import GB
from test.support.meshes import mesh


@pytest.fixture
def prepare(tmp_path):
    def prepare(**fields):
        config = mesh(2, 1).model_copy(update=fields)
        return prepare_host(HostSetup(config.model_dump_json(), False, 1, [0, 1], str(tmp_path), 0), config)

    return prepare


def test_a_host_tells_the_size_of_each_device_and_does_not_touch_them_itself(prepare, monkeypatch):
    touched = fake_gpus.install(monkeypatch)
    assert prepare(device="auto").device_bytes == (80 * GB, 24 * GB)
    assert not touched
    assert prepare(device="cpu").device_bytes == ()
