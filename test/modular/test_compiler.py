"""`CompiledBlock`, its cache and the check of the toolchain."""

import _ctypes
import functools
import sysconfig
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from mstar.config import ConfigError
from mstar.layers import compile_cache
from mstar.layers.attention_kernel import attention
from mstar.layers.compile_cache import prepare_cache
from mstar.layers.compiler import CompiledBlock
from mstar.layers.convolution import Conv3dByFrames, best_conv3d
from mstar.layers.linear import Linear
from mstar.layers.toolchain import check_toolchain
from test.support.compiling import CountingBackend


@pytest.fixture(autouse=True)
def backend(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # so that it is restored
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=(ours := CountingBackend()))
    )
    return ours


def call(block, x):
    return block(x)


@torch.inference_mode()
def test_a_call_never_compiles(backend, tmp_path, caplog):
    first, second, wider = (Linear(torch.randn(outputs, 3)) for outputs in (4, 4, 5))
    compiled = CompiledBlock(call, first, [torch.zeros(2, 3)], tmp_path)
    for block, x, runs_graph in [
        (first, torch.randn(2, 3), True),
        (second, torch.randn(3, 9000).T, True),
        (first, torch.randn(1, 3), False),
        (first, torch.randn(0, 3), False),
        (wider, torch.randn(7, 3), False),
        (wider, torch.randn(8, 3), False),
    ]:
        before = backend.runs
        torch.testing.assert_close(compiled(block, x), block(x))
        assert backend.runs - before == runs_graph
    assert len(backend.graphs) == 1
    assert caplog.text.count("runs uncompiled") == 1 and "[[7, 3]]" in caplog.text


@torch.inference_mode()
def test_blocks_do_not_share_torchs_limit_of_graphs(backend, tmp_path):
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in 3, 4:
            CompiledBlock(call, Linear(torch.ones(2, width)), [torch.zeros(2, width)], tmp_path)
    assert len(backend.graphs) == 2


def test_a_graph_break_is_an_error_that_names_the_block(tmp_path):
    with pytest.raises(RuntimeError, match=r"model_kwargs\.compile: torch could not compile Linear"):
        CompiledBlock(lambda block, x: print(x), Linear(torch.ones(2, 2)), [torch.zeros(2, 2)], tmp_path)


def test_compiled_attention_keeps_its_gradient():
    x = torch.randn(1, 2, 3, 4, requires_grad=True)
    outputs = (function(x, x, x).sum() for function in (attention, torch.compile(attention, fullgraph=True)))
    torch.testing.assert_close(*(torch.autograd.grad(output, x) for output in outputs))


@pytest.mark.parametrize("mode", [best_conv3d, lambda x: Conv3dByFrames()])
@torch.inference_mode()
def test_the_chosen_convolution_compiles(mode):
    def convolve(x):
        with mode(x):
            return layer(x)

    layer, x = torch.nn.Conv3d(2, 3, 2), torch.randn(1, 2, 3, 4, 5)
    torch.testing.assert_close(torch.compile(convolve, fullgraph=True)(x), layer(x))


def test_half_a_library_is_dropped_unless_it_is_being_linked(tmp_path):
    folder, whole = prepare_cache(tmp_path), Path(_ctypes.__file__).read_bytes()
    contents = {
        "whole": whole,
        "empty": b"",
        "cut": whole[:-1],
        "headless": bytes(64) + whole[64:],
        "busy": b"",
    }
    for name in "ab", "locks":
        (folder / name).mkdir()
    for key, content in contents.items():
        (folder / "ab" / f"{key}.main.so").write_bytes(content)
    with FileLock(folder / "locks/busy.lock"):
        prepare_cache(tmp_path)
    assert sorted(path.name for path in folder.glob("ab/*")) == ["busy.main.so", "whole.main.so"]


def test_hosts_with_other_instructions_share_no_code(monkeypatch, tmp_path):
    monkeypatch.setattr(compile_cache, "CPU_INFO", info := tmp_path / "cpuinfo")

    def folder_of(megahertz, flags):
        info.write_text(f"cpu MHz\t: {megahertz}\nflags\t\t: {flags}\n")
        return prepare_cache(tmp_path)

    assert folder_of(2000, "avx2") == folder_of(3000, "avx2") != folder_of(3000, "avx2 fma4")


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot write to .*MSTAR_CACHE_DIR"):
        prepare_cache(tmp_path / "file")


@pytest.mark.parametrize(
    ("device", "variables", "cause"),
    [
        ("cpu", {"PATH": ""}, r"a C\+\+ compiler, but finds no 'g\+\+'"),
        ("cpu", {"CXX": "absent"}, "finds no 'absent'"),
        ("cpu", {"CXX": "false"}, "false does not work: it exits with 1"),
        ("cuda", {"PATH": ""}, "a C compiler, but finds no 'gcc' or 'clang'"),
    ],
)
def test_a_missing_compiler_is_named(monkeypatch, device, variables, cause):
    for name in "CC", "CXX":
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=cause):
        check_toolchain(device)


def test_missing_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    with pytest.raises(ConfigError, match=r"Python's headers: .*Python\.h"):
        check_toolchain("cpu")
