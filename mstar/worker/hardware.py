"""Describing a host's devices and libraries. On an accelerator this initialises the driver."""

import contextlib
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from msgspec import Struct, structs

from mstar.cluster.memory import available_memory
from mstar.layers.attention_kernel import attention_kernel, avoid_cudnn_attention
from mstar.layers.convolution import FIRST_SOUND_CUDNN, lacks_conv3d
from mstar.layers.video_attention import advice_for, video_kernel
from mstar.protocol.hardware import Device, Hardware
from mstar.worker import driver

USUAL_HEAD_DIM = 128


class Question(Struct, frozen=True):
    device_type: str
    dtype: str
    ranks: int | None  # on this host, so that it tries few devices and only theirs. With None it tries all


def describe_cpu(question: Question) -> Hardware:
    kernel = attention_kernel(torch.device("cpu"), getattr(torch, question.dtype), USUAL_HEAD_DIM)
    cpu = Device(_cpu_name(), psutil.virtual_memory().total, available_memory(), kernel)
    return Hardware(str(torch.__version__), [cpu])


def describe(question: Question) -> Iterator[Hardware]:
    """Ever fuller answers. A start needs only the first, so it outlives a crash or a hang in the rest."""
    kind, dtype = question.device_type, getattr(torch, question.dtype)
    accelerator = getattr(torch, kind)
    accelerator.init()  # from here on the count is the runtime's, which may be less than NVML's
    properties = [accelerator.get_device_properties(index) for index in range(accelerator.device_count())]
    devices = [Device(each.name, each.total_memory) for each in properties]
    yield (hardware := Hardware(str(torch.__version__), devices))
    if kind == "xpu":
        hardware = structs.replace(hardware, driver=_if_known(lambda: str(properties[0].driver_version)))
    else:
        hardware = _with_cuda_libraries(hardware, dtype)
    yield hardware
    avoid_cudnn_attention()  # as the ranks do
    names = [each.name for each in devices]
    for index, name in enumerate(names[: question.ranks]):
        if question.ranks is None or names.index(name) == index:  # a context takes most of a second
            devices = devices.copy()
            devices[index] = _tried(devices[index], torch.device(kind, index), dtype)
            yield structs.replace(hardware, devices=devices)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _if_known(ask: Callable[[], str | None]) -> str | None:
    try:
        return ask()
    except Exception:
        return None


def _tried(described: Device, device: torch.device, dtype: torch.dtype) -> Device:
    """A fault of one device is no fault of the host: it fails only the ranks that use it."""
    try:
        getattr(torch, device.type).set_device(device)  # the choice of kernel goes by the current device
        free, _ = getattr(torch, device.type).mem_get_info(device)
    except Exception as error:
        return structs.replace(described, error=one_line(error))
    usual, for_video = (each(device, dtype, USUAL_HEAD_DIM) for each in (attention_kernel, video_kernel))
    advice = advice_for(for_video, device)
    return structs.replace(
        described, free_bytes=free, attention=usual, video_attention=for_video, advice=advice
    )


def _with_cuda_libraries(hardware: Hardware, dtype: torch.dtype) -> Hardware:
    is_amd, cudnn, warnings = bool(torch.version.hip), None, []
    try:
        if number := torch.backends.cudnn.version():
            cudnn = f"{_dotted(number, 1000)} (MIOpen)" if is_amd else _dotted(number, 100)
        if lacks_conv3d(torch.device("cuda"), dtype):
            warnings.append(
                f"cuDNN {cudnn or 'is missing, or'} is older than {_dotted(FIRST_SOUND_CUDNN, 100)}, so "
                "torch has no good kernel for 16-bit 3-D convolutions. mstar runs those of a video decoder "
                "frame by frame instead. For the native kernel, install a torch with a newer cuDNN."
            )
    except RuntimeError as error:  # another cuDNN was loaded than torch was built for
        warnings.append(" ".join(str(error).split()))
    release = _if_known(driver.describe_amd if is_amd else driver.describe_nvidia)
    return structs.replace(hardware, driver=release, nccl=_if_known(_nccl), cudnn=cudnn, warnings=warnings)


def _nccl() -> str:
    from torch.cuda import nccl

    return ".".join(map(str, nccl.version()[:3])) + (" (RCCL)" if torch.version.hip else "")


def _dotted(number: int, base: int) -> str:
    return f"{number // base**2}.{number // base % base}.{number % base}"


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
