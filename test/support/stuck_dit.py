"""The node of `StuckCosmos3`, apart because it imports torch."""

import os
import threading
from pathlib import Path

from mstar.layers import attention_kernel
from mstar.models.cosmos3.dit import Dit


class StuckDit(Dit):
    def warm_up(self):
        attention, file = attention_kernel.attention, Path(os.environ["STUCK_FILE"])

        def attend_or_hang(*args, **kwargs):
            if file.exists():
                file.unlink()
                threading.Event().wait()
            return attention(*args, **kwargs)

        if self.context.sp.global_rank == 1:
            attention_kernel.attention = attend_or_hang  # only the custom op looks it up here
        super().warm_up()
