"""A stock pipeline whose rank 1 hangs once inside its denoiser, when the file named in STUCK_FILE appears."""

from typing import ClassVar

from mstar.models.pipeline.model import StockPipeline


class StuckPipeline(StockPipeline):
    nodes: ClassVar = {"pipeline": "test.support.stuck_nodes:StuckNode"}
