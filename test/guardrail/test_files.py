"""The guardrail's files, and what stops a start."""

import logging
import sys

import pytest
import torch
from huggingface_hub import constants

from mstar.config import ConfigError, DeploymentConfig
from mstar.models.cosmos3.guardrail import files
from mstar.models.cosmos3.guardrail.checks import Guardrail
from mstar.models.cosmos3.guardrail.preflight import prepare_checker
from mstar.models.cosmos3.options import NVIDIA_CHECKER
from mstar.protocol.hosts import HostFailed, Prepared
from mstar.protocol.template import HostSetup
from mstar.worker.prepare import prepare_host
from test.support.cosmos3 import checkpoint, deployment
from test.support.guardrail import DETECTOR, GATED, UNLICENSED, save_detector


def load():
    return Guardrail(NVIDIA_CHECKER, torch.device("cpu"))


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


def test_cached_files_need_no_hub_and_no_token(hub, monkeypatch):
    prepare_checker(NVIDIA_CHECKER)
    assert not any("video_content_safety_filter" in name for name in hub.downloads)
    hub.asked.clear()
    monkeypatch.delenv("HF_TOKEN")
    load_before = torch.load
    prepare_checker(NVIDIA_CHECKER)
    assert load().check_prompt("a fox") == "allowed"
    assert not hub.asked
    assert torch.load is load_before and not constants.HF_HUB_OFFLINE


def test_a_download_that_was_cut_short_is_finished(hub):
    files.fetch_files()
    hub.cached("blocklist/custom/more").unlink()
    assert load().check_prompt("a troll") == "blocked"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("blocklist/custom/more", lambda file: file.write_bytes(b"\xff"), "UnicodeDecodeError"),
        ("blocklist/custom", lambda it: [file.write_text("") for file in it.iterdir()], "lists no word"),
        (DETECTOR, lambda file: save_detector(file, "ClassHead.0.conv1x1.bias"), "lacks 1 weights"),
        ("chat_template.jinja", lambda file: file.write_text("no cue"), "no 'Safety:' label"),
    ],
)
def test_a_damaged_file_stops_the_start(hub, name, damage, message):
    """The package would load each of these, and let through what it should not."""
    files.fetch_files()
    damage(hub.cached(name))
    with pytest.raises(ConfigError, match=f"did not load.*{message}"):
        load()


def test_a_package_that_cannot_be_imported_is_found_before_the_ranks_start(hub, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("cosmos_guardrail")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ConfigError, match=r"did not load.*cv2.*libgl1"):
        prepare_checker(NVIDIA_CHECKER)


def test_only_the_host_of_the_decoder_needs_access(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    fields = deployment(checkpoint(), tp=2, model_kwargs={"enable_guardrail": True})
    config = DeploymentConfig.model_validate(fields)

    def prepare(rank):
        return prepare_host(HostSetup("", True, 2, [rank], str(tmp_path), logging.INFO), config)

    assert isinstance(prepare(1), Prepared) and not hub.asked
    failed = prepare(0)
    assert isinstance(failed, HostFailed) and failed.is_bad_config
