"""The nodes of `StuckCosmos3` and `StuckPipeline`, apart because they import torch."""

import os
import threading
from pathlib import Path
from unittest import mock

from mstar.layers import attention_kernel
from mstar.models.cosmos3.dit import Dit
from mstar.models.pipeline.node import Pipeline


def hang_once_if_told(*_):
    if (file := Path(os.environ["STUCK_FILE"])).exists():
        file.unlink()
        threading.Event().wait()


class StuckDit(Dit):
    def predict(self, *args):
        """Only the custom op calls `_takes_groups`, so the graph has no guard on it."""
        real, is_stuck = attention_kernel._takes_groups, self.context.sp.global_rank == 1
        with mock.patch.object(
            attention_kernel, "_takes_groups", lambda *each: (is_stuck and hang_once_if_told()) or real(*each)
        ):
            return super().predict(*args)


class StuckNode(Pipeline):
    def warm_up(self):
        if self.context.sp.global_rank == 1:
            self.pipe.transformer.single_transformer_blocks[0].register_forward_hook(hang_once_if_told)
        super().warm_up()
