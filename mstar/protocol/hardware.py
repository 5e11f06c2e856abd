"""What a host has found out about its devices and the libraries that drive them."""

from msgspec import Struct


class Device(Struct, frozen=True):
    name: str
    total_bytes: int
    # The rest takes a context on the device, so it is known only of those that were tried.
    free_bytes: int | None = None
    attention: str | None = None  # the kernel that the deployment's dtype gets
    error: str | None = None
    video_attention: str | None = None  # the kernel that a full-size video gets
    advice: str | None = None  # where that is a slow one


class Hardware(Struct, frozen=True):
    torch: str
    devices: list[Device]  # all that the host can see, by torch's index
    driver: str | None = None
    nccl: str | None = None
    cudnn: str | None = None
    warnings: list[str] = []
