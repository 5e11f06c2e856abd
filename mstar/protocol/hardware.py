"""What a host has found out about its devices and the libraries that drive them."""

from msgspec import Struct


class Device(Struct, frozen=True):
    name: str
    total_bytes: int


class Hardware(Struct, frozen=True):
    devices: list[Device]  # all that the host can see, by torch's index
