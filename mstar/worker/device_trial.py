"""Trying a rank's device between requests."""

import torch

from mstar.worker.failures import is_out_of_memory


class DeviceTrial:
    """One kernel and one copy back, on memory that is set aside before the weights load."""

    def __init__(self, device: torch.device) -> None:
        self._cell = torch.zeros(1, dtype=torch.int64, device=device)
        self._count = 0
        self._write_and_read()  # a kernel's first launch loads it, which takes memory too

    def run(self) -> None:
        """Raises or hangs where the device is dead. One that is only full has answered."""
        try:
            self._write_and_read()
        except Exception as error:
            # The driver's own refusal has no class, unlike that of torch's allocator.
            if not is_out_of_memory(error) and "out of memory" not in str(error).lower():
                raise

    def _write_and_read(self) -> None:
        self._count += 1
        if (found := self._cell.fill_(self._count).item()) != self._count:
            raise RuntimeError(f"{self._cell.device} was given {self._count} to store, and gave back {found}")
