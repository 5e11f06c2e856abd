"""The tests of `cosmos_guardrail` itself. Run `make test-guardrail`: without the package they fail."""

import runpy
from pathlib import Path

import pytest
import torch

from mstar.models.cosmos3.guardrail.files import NVIDIA_CHECKER
from mstar.models.cosmos3.guardrail.nvidia import NvidiaGuardrail as Guardrail
from test.support.guardrail import (
    DETECTOR,
    GATED,
    TEXT_MODEL,
    gated_files,
    hub_in_use,
    save_detector,
    text_model,
)

SITE = Path(__file__).parent / "site"
runpy.run_path(str(SITE / "sitecustomize.py"))
torch.set_num_threads(1)  # on a busy machine, threads that wait for each other are far slower


@pytest.fixture(scope="session")
def repositories(tmp_path_factory):
    gated = gated_files(tmp_path_factory.mktemp("gated"))
    save_detector(gated / DETECTOR)
    return {GATED: gated, TEXT_MODEL: text_model(tmp_path_factory.mktemp("text"))}


@pytest.fixture
def hub(repositories, tmp_path):
    with hub_in_use(repositories, tmp_path / "home", SITE) as hub:
        yield hub


@pytest.fixture(scope="session")
def guardrail(repositories, tmp_path_factory):
    with hub_in_use(repositories, tmp_path_factory.mktemp("home"), SITE):
        return Guardrail(NVIDIA_CHECKER, torch.device("cpu"))
