"""Loading the package from its files, whole or damaged."""

import pytest
import torch
from huggingface_hub import constants

from mstar.config import ConfigError
from mstar.models.cosmos3.guardrail import files
from mstar.models.cosmos3.guardrail.files import NVIDIA_CHECKER, prepare_checker
from mstar.models.cosmos3.guardrail.nvidia import NvidiaGuardrail as Guardrail
from test.support.guardrail import DETECTOR, save_detector


def load():
    return Guardrail(NVIDIA_CHECKER, torch.device("cpu"))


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
    files.fetch(files.GATED, files.TEXT_MODEL)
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
    files.fetch(files.GATED, files.TEXT_MODEL)
    damage(hub.cached(name))
    with pytest.raises(ConfigError, match=f"did not load.*{message}"):
        load()
