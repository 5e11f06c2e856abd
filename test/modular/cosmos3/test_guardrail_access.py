"""Access to the files of NVIDIA's guardrail. An empty package stands in for it: see test/guardrail."""

import logging
import sys

import pytest
from huggingface_hub import constants

from mstar.config import ConfigError, DeploymentConfig
from mstar.models.cosmos3.guardrail import files
from mstar.models.cosmos3.guardrail.files import NVIDIA_CHECKER, prepare_checker
from mstar.protocol.hosts import HostFailed, Prepared
from mstar.protocol.template import HostSetup
from mstar.worker.prepare import prepare_host
from test.support.cosmos3 import checkpoint, deployment, edited_checkpoint
from test.support.guardrail import GATED, TEXT_MODEL, UNLICENSED, gated_files, hub_in_use, write_files
from test.support.hub import REPO
from test.support.server import Server


@pytest.fixture
def hub(tmp_path, monkeypatch):
    site = write_files(tmp_path / "site", {"cosmos_guardrail.py": "class CosmosSafetyChecker: ..."})
    monkeypatch.syspath_prepend(site)
    text = write_files(tmp_path / "text", dict.fromkeys(["config.json", "model.safetensors"], "{}"))
    repositories = {GATED: gated_files(tmp_path / "gated"), TEXT_MODEL: text}
    with hub_in_use(repositories, tmp_path / "home", site) as hub:
        yield hub
    sys.modules.pop("cosmos_guardrail", None)


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("", "has no token.*accept its licence.*set HF_TOKEN"),
        ("hf_revoked", "does not accept this host's token.*valid one"),
        (UNLICENSED, "token has no access.*accept its licence"),
    ],
)
def test_no_access_is_named_with_its_cure(hub, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ConfigError, match=f"{GATED}.*{message}.*enable_guardrail=false"):
        prepare_checker(NVIDIA_CHECKER)
    assert not hub.downloads


def test_a_silent_hub_is_not_waited_for(hub, monkeypatch):
    monkeypatch.setattr(files, "HUB_TIMEOUT_S", 0.1)
    hub.answering.clear()
    with pytest.raises(ConfigError, match=f"not in {constants.HF_HUB_CACHE}.*Timeout"):
        prepare_checker(NVIDIA_CHECKER)


def test_a_package_that_cannot_be_imported_is_found_before_its_text_model_comes(hub, tmp_path):
    (tmp_path / "site/cosmos_guardrail.py").write_text("raise ImportError('libGL.so.1')")
    with pytest.raises(ConfigError, match=r"did not load.*libGL\.so\.1.*libgl1"):
        prepare_checker(NVIDIA_CHECKER)
    assert hub.downloads and not any(TEXT_MODEL in name for name in hub.downloads)


def test_only_the_host_of_the_decoder_needs_access(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    fields = deployment(checkpoint(), tp=2, model_kwargs={"enable_guardrail": True})
    config = DeploymentConfig.model_validate(fields)

    def prepare(rank):
        return prepare_host(HostSetup("", True, 2, [rank], str(tmp_path), logging.INFO), config)

    assert isinstance(prepare(1), Prepared) and not hub.asked
    failed = prepare(0)
    assert isinstance(failed, HostFailed) and failed.is_bad_config


def test_without_a_token_a_server_stops_before_any_weights_come(hub, tmp_path):
    guarded = {"model_index.json": {"enable_safety_checker": True}}
    hub.folders[REPO] = edited_checkpoint(tmp_path / "checkpoint", guarded)
    with Server(deployment(REPO), tmp_path, env=hub.env | {"HF_TOKEN": ""}, healthy=False) as server:
        assert server.wait_exit(120) == 2
    assert "this host has no token" in server.log
    assert hub.downloads and not any(name.endswith(".safetensors") for name in hub.downloads)
