"""Trying each Triton kernel: `python -m test.support.kernels interpret|build FOLDER_OF_TRITON`."""

import sys
from unittest import mock

import torch

from mstar.layers import fp8, fused, mlp, norm  # noqa: F401 (they have the plain paths)
from mstar.layers.rotary import Rotation


def cases(device, dtype, tokens=3):
    """The arguments of each kernel: views into wider rows, with widths that are no power of two."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    for heads, head_dim in (5, 24), (20, 128):
        width, angles = heads * head_dim, torch.randn(tokens, head_dim // 2, generator=generator)
        phases = torch.polar(torch.ones_like(angles), angles)[:, None].to(device)
        rotation, scales = Rotation(angles, device, dtype), random(tokens, 1, 1, dtype=torch.float32)
        yield "swiglu", random(tokens, 2 * width)
        yield (
            "norm_and_rotate",
            random(tokens, heads + 2, head_dim)[:, 1:-1],
            random(head_dim),
            1e-6,
            rotation,
        )
        for each in phases, None:
            yield "scale_and_turn", random(tokens, heads + 2, head_dim)[:, 1:-1], scales, random(width), each
        yield "layer_norm", random(tokens, width) + 3, *random(2, width, dtype=torch.float32), 1e-6
        # Values that need no rounding, where Triton's interpreter drops a carry. Some must be clamped.
        x = (60 * random(tokens, width)).to(fp8.FP8).to(dtype)
        yield "to_fp8", x, 0.5 ** torch.arange(tokens, device=device)[:, None].remainder(4)


def compare(device, dtype):
    """Yield the name of each kernel that agrees with its plain path, and writes nowhere else."""
    from mstar.layers import triton_kernels

    for (name, *ours), (_, *theirs) in zip(cases(device, dtype), cases(device, dtype), strict=True):
        expected = fused.PATHS[name].plain(*theirs)
        fused.check_agreement(getattr(triton_kernels, name)(*ours), expected)
        if (whole := ours[0]._base) is not None:
            assert torch.equal(whole[:, [0, -1]], theirs[0]._base[:, [0, -1]])
        yield name


def build():
    """With the arguments that each launch has, as far as the machine code."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    from mstar.layers import triton_kernels

    def run(kernel, *args, grid, warmup, num_warps=4, **named):
        values = dict(zip(kernel.arg_names, args, strict=False)) | named
        fixed = {x.name: values[x.name] for x in kernel.params if x.is_constexpr or values[x.name] is None}
        types = {
            name: "constexpr" if name in fixed else mangle_type(values[name]) for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, types, fixed)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps}).asm["cubin"]

    with mock.patch.object(JITFunction, "run", run):
        for name, *arguments in list(cases("cpu", torch.bfloat16))[6:]:
            getattr(triton_kernels, name)(*arguments)
            yield name


if __name__ == "__main__":
    sys.path.append(sys.argv[2])
    print(*build() if sys.argv[1] == "build" else compare("cpu", torch.float32))
