"""What a host finds out about its accelerators, and says, before any rank starts. The GPUs are doubles."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch
from msgspec import to_builtins

from mstar.cli import options
from mstar.cli.check_report import report_text
from mstar.cluster.torch_build import built_for
from mstar.config import ConfigError
from mstar.distributed.devices import NEWEST_TESTED_TORCH
from mstar.protocol.template import HostSetup
from mstar.worker import allocator, hardware, survey
from mstar.worker.hardware import Question
from mstar.worker.prepare import prepare_host
from test.support import fake_gpus
from test.support.fake_gpus import GB
from test.support.meshes import mesh
from test.support.server import wait_until

MASKS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (*MASKS, *allocator.VARIABLES):
        monkeypatch.setenv(name, "")  # so that what a test sets is undone too
        monkeypatch.delenv(name)


@pytest.fixture
def prepare(tmp_path):
    def prepare(**fields):
        config = mesh(2, 1).model_copy(update=fields)
        return prepare_host(HostSetup(config.model_dump_json(), False, 1, [0, 1], str(tmp_path), 0), config)

    return prepare


def refuse():
    raise RuntimeError("CUDA driver initialization failed")


def shown(found):
    """What `mstar check` prints of it, after torch's version."""
    report = {"ok": True, "world_size": 1, "device": "cuda", "strategy": "two_pass", "groups": []}
    return report_text(report | {"hosts": [{"host": 0, "name": "box", **to_builtins(found)}]}).splitlines()[
        2:-2
    ]


def test_a_host_tells_the_size_of_each_device_and_does_not_touch_them_itself(prepare, monkeypatch):
    touched = fake_gpus.install(monkeypatch)
    prepared = prepare(device="auto")
    assert prepared.device_bytes == (80 * GB, 24 * GB)
    assert not touched and not prepared.hardware.warnings
    assert prepare(device="cpu").device_bytes == ()


def test_serve_tries_one_of_each_kind_of_device_and_only_those_of_its_ranks(monkeypatch, tmp_path):
    torch.ones(2**20).sum()  # starts OpenMP's threads, which a fork lacks
    fake_gpus.install(monkeypatch, [80 * GB, 80 * GB, 24 * GB, 16 * GB])
    devices = survey.survey(Question("cuda", "bfloat16", ranks=3), tmp_path).devices
    assert [each.attention for each in devices] == ["flash", None, "flash", None]


def test_check_shows_the_versions_and_each_device_even_beside_a_broken_one(prepare, monkeypatch):
    fake_gpus.install(monkeypatch, broken=[1])
    found = prepare(device="cuda").hardware
    *lines, advice = shown(found)
    assert advice.startswith("  slow") and "install FlashAttention-3" in advice
    assert lines == [
        "  driver  580.65.06 (CUDA 13.0)",
        "  NCCL    2.28.9",
        "  cuDNN   9.28.1",
        "  cuda:0  Card 80, 79.0 GB free of 80.0 GB, attention kernel: flash, for a full-size video: flash",
        "  cuda:1  Card 24, FAILED: RuntimeError: CUDA error: uncorrectable ECC error",
    ]
    assert found.warnings[0].startswith("cuda:1 (Card 24) cannot be used")


@pytest.mark.parametrize(
    ("fault", "words"),
    [(refuse, "initialization failed"), (lambda: os._exit(9), "ended with 9"), (signal.pause, "within 2 s")],
)
def test_a_probe_that_raises_crashes_or_hangs_does_not_stop_the_start(prepare, monkeypatch, fault, words):
    fake_gpus.install(monkeypatch, [80 * GB] * 2)
    monkeypatch.setattr(hardware, "attention_kernel", lambda *_: fault())
    monkeypatch.setattr(survey, "SURVEY_TIMEOUT_S", 2)
    prepared = prepare(device="cuda")
    (warning,) = prepared.hardware.warnings
    assert prepared.device_bytes == (80 * GB,) * 2 and "incomplete" in warning and words in warning
    assert shown(prepared.hardware)[2:4] == ["  cuDNN   9.28.1", "  cuda:0  Card 80, 80.0 GB"]


def test_a_version_that_cannot_be_read_hides_no_other(prepare, monkeypatch):
    fake_gpus.install(monkeypatch)
    monkeypatch.setattr(torch.cuda.nccl, "version", refuse)
    lines = shown(prepare(device="cuda").hardware)
    assert lines[1:3] == ["  NCCL    unknown", "  cuDNN   9.28.1"] and lines[3].endswith("flash")


def test_an_old_driver_is_named_with_both_versions_and_the_cure(prepare, monkeypatch):
    fake_gpus.install(monkeypatch, init=refuse)
    fake_gpus.install_driver(monkeypatch, "570.86.15", 12080)
    message = prepare(device="auto").message
    for words in ("570.86.15 (CUDA 12.8) is too old", "CUDA 13.0", "580 or newer", "initialization failed"):
        assert words in message
    assert "fork" not in message


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fresh process would find a real device")
def test_where_a_fork_fails_a_fresh_process_asks_and_its_error_is_kept(prepare, monkeypatch):
    fake_gpus.install(monkeypatch, init=refuse)
    message = prepare(device="cuda").message
    assert re.search("cannot use cuda: .*(not compiled with CUDA|no NVIDIA driver)", message)


def test_a_driver_that_hangs_is_given_up(prepare, monkeypatch):
    fake_gpus.install(monkeypatch, init=signal.pause)
    monkeypatch.setattr(survey, "SURVEY_TIMEOUT_S", 0.1)
    before = set(psutil.Process().children())
    assert "did not list its devices within 0.1 s" in prepare(device="cuda").message
    wait_until(lambda: set(psutil.Process().children()) <= before, "the child's end")


@pytest.mark.parametrize(
    ("build", "driver", "mask", "words"),
    [
        (None, ("580.1", 13000), None, "is a CPU build"),
        ("13.0", (None, 0), None, "there is no NVIDIA driver"),
        ("13.0", ("550.1", 12040), None, "550.1 (CUDA 12.4) is too old"),
        ("13.0", ("580.1", 13000), "7", "no device is visible with CUDA_VISIBLE_DEVICES=7"),
        ("12.8", ("550.1", 12040), None, "the driver shows no device"),
    ],
)
def test_auto_says_why_it_takes_the_cpu(prepare, monkeypatch, caplog, build, driver, mask, words):
    fake_gpus.install(monkeypatch, sizes=())
    fake_gpus.install_driver(monkeypatch, *driver)
    monkeypatch.setattr(torch.version, "cuda", build)
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    (warning,) = prepare(device="auto").hardware.warnings
    assert words in warning and "device: cpu" in warning and warning in caplog.text
    assert not prepare(device="cpu").hardware.warnings
    assert words in prepare(device="cuda").message


def test_the_math_kernel_is_named(prepare, monkeypatch):
    fake_gpus.install(monkeypatch, [16 * GB] * 2, kernel="math")
    (warning,) = prepare(device="cuda").hardware.warnings
    assert "math kernel for attention in bfloat16 on Card 16" in warning and "dtype: float32" in warning


def test_memory_that_another_program_has_is_named(prepare, monkeypatch):
    fake_gpus.install(monkeypatch, [80 * GB] * 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (30 * GB, 80 * GB))
    warning = prepare(device="cuda").hardware.warnings[0]
    assert "has only 30.0 GB free, but the memory plan counts on 80.0 GB" in warning
    assert not prepare(device="cuda", device_memory=30 * GB).hardware.warnings


def test_an_old_cudnn_is_named_where_it_matters(prepare, monkeypatch):
    fake_gpus.install(monkeypatch, cudnn=91002)
    (warning,) = prepare(device="cuda").hardware.warnings
    assert warning.startswith("cuDNN 9.10.2 is older than 9.16")
    assert not prepare(device="cuda", dtype="float32").hardware.warnings


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [("2.9.1", False), ("2.16.3+cu132", False), ("2.17.0a0+git1", True), ("3.0.0", True)],
)
def test_a_torch_newer_than_those_tested_gets_a_notice(prepare, monkeypatch, version, is_newer):
    monkeypatch.setattr(torch, "__version__", version)
    assert ["is newer than" in each for each in prepare(device="cpu").hardware.warnings] == [True] * is_newer


def test_the_newest_tested_torch_is_the_makefiles():
    makefile = (Path(__file__).parents[2] / "Makefile").read_text()
    assert re.search(r"^TORCH_VERSIONS \?=.* (\d+\.\d+)\.\d+$", makefile, re.M)[1] == NEWEST_TESTED_TORCH


def test_the_build_is_found_without_torch():
    assert built_for() == next(
        (kind for kind in ("cuda", "hip", "xpu") if getattr(torch.version, kind)), None
    )


def test_gpus_takes_effect_on_rocm_by_torchs_own_reading(monkeypatch):
    monkeypatch.setattr(options, "built_for", lambda: "hip")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1,2,3")
    options.choose_devices("5,6")
    assert torch.cuda._parse_visible_devices() == [5, 6]
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6")
    options.choose_devices("2,0")
    assert (torch.cuda._parse_visible_devices(), os.environ["ROCR_VISIBLE_DEVICES"]) == ([2, 0], "4,5,6")
    with pytest.raises(ConfigError, match="ROCR_VISIBLE_DEVICES=4,5,6 leaves 3 devices"):
        options.choose_devices("4,5")


def test_rocms_variables_mean_nothing_on_nvidia(monkeypatch):
    monkeypatch.setattr(options, "built_for", lambda: "cuda")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")  # Slurm sets it on any GPU
    options.choose_devices("4,5")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5" and "HIP_VISIBLE_DEVICES" not in os.environ


@pytest.mark.parametrize("variable", allocator.VARIABLES)
def test_cuda_gets_expandable_segments_unless_the_user_has_chosen(monkeypatch, variable):
    monkeypatch.setattr(allocator, "built_for", lambda: "hip")
    assert not allocator.use_expandable_segments()
    monkeypatch.setattr(allocator, "built_for", lambda: "cuda")
    assert allocator.use_expandable_segments()
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    allocator.drop_expandable_segments()
    assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
    monkeypatch.setenv(variable, "max_split_size_mb:512")
    assert not allocator.use_expandable_segments() and os.environ[variable] == "max_split_size_mb:512"
