"""The tests of `cosmos_guardrail` itself. Run `make test-guardrail`: without the package they fail."""

import contextlib
import os
import runpy
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from test.support.guardrail import GATED, LICENSED, TEXT_MODEL, gated_files, serving, text_model
from test.support.server import ROOT

SITE = Path(__file__).parent / "site"
runpy.run_path(str(SITE / "sitecustomize.py"))
torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are far slower


@pytest.fixture(scope="session")
def repositories(tmp_path_factory):
    return {
        GATED: gated_files(tmp_path_factory.mktemp("gated")),
        TEXT_MODEL: text_model(tmp_path_factory.mktemp("text")),
    }


@contextlib.contextmanager
def hub_in_use(repositories, home):
    """For this process and, with `hub.env`, for a server. The cache is empty and the token is licensed."""
    with serving(dict(repositories)) as hub, pytest.MonkeyPatch.context() as patch:
        hub.env = hub.environment(home) | {
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "0",
            "HF_TOKEN": LICENSED,
            "HF_TOKEN_PATH": str(home / "token"),
            "HUGGING_FACE_HUB_TOKEN": "",
            "PYTHONPATH": f"{ROOT}{os.pathsep}{SITE}",
        }
        for name, value in hub.env.items():
            patch.setenv(name, value)
        # The hub's client has read its variables at import.
        settings = {name: hub.env[name] for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH")} | {
            "ENDPOINT": hub.env["HF_ENDPOINT"],
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.env["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        hub.cached = lambda name: next((home / "hub").glob(f"*/snapshots/*/{name}"))
        yield hub


@pytest.fixture
def hub(repositories, tmp_path):
    with hub_in_use(repositories, tmp_path / "home") as hub:
        yield hub


@pytest.fixture(scope="session")
def guardrail(repositories, tmp_path_factory):
    from mstar.models.cosmos3.guardrail.checks import Guardrail
    from mstar.models.cosmos3.options import NVIDIA_CHECKER

    with hub_in_use(repositories, tmp_path_factory.mktemp("home")):
        return Guardrail(NVIDIA_CHECKER, torch.device("cpu"))
